import pytest
from ray_drivers import program


@pytest.fixture
def launch(python):
    """Starts an interpreter on a test host, by default the head."""

    def launch(cluster, *arguments, on=None, files=(), **variables):
        command = [*cluster.on(on or cluster.nodes[0], **variables), cluster.python, *arguments]
        return python("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command, files=files)

    return launch


@pytest.fixture
def script(launch):
    def script(cluster, body, files=(), **options):
        main = program(body)
        return launch(cluster, "main.py", files={"main.py": main, **dict(files)}, **options)

    return script
