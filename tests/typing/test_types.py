"""The types that a user's checker sees in the installed package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Of torch's types the program needs only the process group's, and the others take long to read.
MYPY_SETTINGS = """
[mypy]
[mypy-torch.*]
follow_imports = skip
[mypy-torch.distributed,torch.distributed.distributed_c10d,torch._C._distributed_c10d]
follow_imports = normal
"""


@pytest.fixture
def project(tmp_path):
    """Outside the checkout, so that none of its settings apply."""
    shutil.copy(Path(__file__).with_name("typed_program.py"), tmp_path)
    return tmp_path


def check(project, *command):
    done = subprocess.run(
        [sys.executable, "-m", *command, "typed_program.py"], cwd=project, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy(project):
    (project / "mypy.ini").write_text(MYPY_SETTINGS)
    check(project, "mypy", "--strict")


def test_pyright(project):
    settings = {"typeCheckingMode": "standard", "reportUnnecessaryTypeIgnoreComment": "error"}
    (project / "pyrightconfig.json").write_text(json.dumps(settings))
    # With --outputjson, the launcher does not look online for a newer version.
    check(project, "pyright", "--outputjson", "--pythonpath", sys.executable)
