"""Workers that are forked from one process, which has done their slow imports."""


def forked(*modules, env=()):
    """Options for `spawn`. Only meshes with equal variables share that process, and only while one lives."""
    return {"preload": list(modules), "threads": 1, "env": {"PYTEST_CURRENT_TEST": None, **dict(env)}}
