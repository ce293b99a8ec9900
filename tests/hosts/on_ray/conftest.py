import pytest
from drivers import become
from scripting import script_of


@pytest.fixture
def launch(python):
    """Starts an interpreter on a test host, by default the head."""

    def launch(cluster, *arguments, on=None, files=(), **variables):
        command = [*cluster.on(on or cluster.nodes[0], **variables), cluster.python, *arguments]
        return python("-c", script_of(become), *command, files=files)

    return launch


@pytest.fixture
def script(launch):
    def script(cluster, program, files=(), **options):
        return launch(cluster, "main.py", files={"main.py": script_of(program), **dict(files)}, **options)

    return script
