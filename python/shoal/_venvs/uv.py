"""Finding and running uv."""

import ctypes
import importlib
import os
import shutil
import signal
import subprocess

from shoal._errors import Error

_PR_SET_PDEATHSIG = 1

# These would send uv to another environment, or change what is installed without changing the key.
_DROPPED = (
    "CONDA_PREFIX",
    "PYTHONHOME",
    "PYTHONPATH",
    "PYTHONPYCACHEPREFIX",
    "UV_DEV",
    "UV_FROZEN",
    "UV_ISOLATED",
    "UV_LOCKED",
    "UV_NO_EDITABLE",
    "UV_NO_INSTALL_LOCAL",
    "UV_NO_INSTALL_PROJECT",
    "UV_NO_INSTALL_WORKSPACE",
    "UV_NO_PROJECT",
    "UV_PROJECT",
    "UV_PROJECT_ENVIRONMENT",
    "UV_PYTHON",
    "UV_SYSTEM_PYTHON",
    "UV_VENV_SEED",
    "UV_WORKING_DIR",
    "VIRTUAL_ENV",
)


class BuildFailed(Error):
    """The text is all that the user needs."""


class Uv:
    def __init__(self, project: str | None) -> None:
        # Without a project, the settings of whatever folder the driver runs in must not count.
        self._command = [_find(), "--color=never", "--no-progress", "--project", project or "/"]

    def run(self, *arguments: str, **variables: str) -> str:
        """Returns the output."""
        prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

        def die_with_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != parent:
                os._exit(1)

        inherited = {name: value for name, value in os.environ.items() if name not in _DROPPED}
        ran = subprocess.run(
            [*self._command, *arguments],
            # Or a build backend would leave a __pycache__ in the user's project.
            env=inherited | variables | {"PYTHONDONTWRITEBYTECODE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            preexec_fn=die_with_parent,
        )
        if ran.returncode < 0:
            raise BuildFailed(f"uv was killed by signal {-ran.returncode}.")
        if ran.returncode:
            raise BuildFailed(ran.stderr.rstrip() or f"uv exited with code {ran.returncode}.")
        return ran.stdout


def _find() -> str:
    try:
        return str(importlib.import_module("uv").find_uv_bin())
    except (ImportError, AttributeError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise BuildFailed(
        f"Building an environment needs uv, and {os.uname().nodename} has it neither as a package nor on "
        "PATH. Install it with `pip install uv`."
    )
