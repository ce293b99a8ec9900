"""On the path of every Python that `shoal watch` starts. It loads nothing until one connects to Ray."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _hook(ray_worker):  # type: ignore[no-untyped-def]
    connect = ray_worker.connect

    def watched_connect(*args, **options):  # type: ignore[no-untyped-def]
        is_rays_own = (options.get("namespace") or "").startswith("_ray_internal")
        if options.get("mode") != ray_worker.SCRIPT_MODE or is_rays_own:
            return connect(*args, **options)
        import runpy

        driver = runpy.run_path(os.path.join(os.path.dirname(_HERE), "launch.py"))["load"]("driver")
        return driver.connect(connect, args, options) if driver else connect(*args, **options)

    ray_worker.connect = watched_connect


class _Finder:
    """Ray's own RAY_RUNTIME_ENV_HOOK is passed over under `uv run`, and would displace a JobConfig."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "ray._private.worker":
            return None
        from importlib.machinery import PathFinder

        if (spec := PathFinder.find_spec(name, path, target)) and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _hook(module))  # type: ignore
        return spec


sys.meta_path.insert(0, _Finder())
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

# The job may have one of its own, which this one hid.
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as _error:
    sys.modules[__name__] = _this
    if _error.name != __name__:
        raise
