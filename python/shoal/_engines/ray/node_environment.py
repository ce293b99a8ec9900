"""The interpreter, code and variables that Ray's runtime environment gives a node."""

import os
import sys
from typing import Any

import ray

from shoal._util.variable_names import MASKS

from .on_node import machine

_INTERPRETERS = ("pip", "uv", "conda", "py_executable", "container", "image_uri")
_OTHER_MASKS = ("ASCEND_RT_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES", "NEURON_RT_VISIBLE_CORES")


def drivers_paths() -> list[str]:
    """Those that a node may share with the driver."""
    return [sys.executable, os.getcwd()]


def _scripts_folder() -> str:
    """Importing Ray puts folders of its own first on the path."""
    rays = os.path.dirname(ray.__file__) + os.sep
    return os.path.abspath(next(entry for entry in sys.path if not entry.startswith(rays)))


class NodeEnvironment:
    def __init__(self, look: dict[str, Any]) -> None:
        """`look` is a DaemonLauncher's."""
        self._look = look
        self._asked = {key: value for key, value in ray.get_runtime_context().runtime_env.items() if value}
        self.variables: dict[str, str] = look["variables"]
        self.cpus: int = look["cpus"]
        self._has_interpreter = any(key in self._asked for key in _INTERPRETERS)
        self._has_folder = "working_dir" in self._asked
        self._has_path = (
            self._has_folder or "py_modules" in self._asked or "PYTHONPATH" in self._asked.get("env_vars", ())
        )
        shares_python = sys.executable in look["present"] and not self._has_interpreter
        shares_folder = os.getcwd() in look["present"] and not self._has_folder
        self.python: str = sys.executable if shares_python else look["python"]
        self.directory: str = os.getcwd() if shares_folder else look["directory"]
        self.has_own_code = self._has_path or not (shares_python and shares_folder)

    def are_the_drivers(self) -> bool:
        """A job's driver is inside the runtime environment. One that gave it to ray.init() is not."""
        return bool(
            self._look["machine"] == machine()
            and (not self._has_interpreter or self._look["prefix"] == sys.prefix)
            and self.directory == os.getcwd()
            and (not self._has_path or set(map(os.path.abspath, self._path())) <= set(sys.path))
        )

    def for_daemon(self) -> dict[str, str]:
        """Modules beside the script are found, as they are on one machine."""
        if not self.has_own_code:
            return {}
        path, beside = self._path(), _scripts_folder()
        if self._has_folder and os.path.commonpath([beside, os.getcwd()]) == os.getcwd():
            path.append(os.path.normpath(os.path.join(self.directory, os.path.relpath(beside))))
        return {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*path, beside]))}

    def for_workers(self) -> dict[str, str | None]:
        """What they get in place of the driver's variables. A driver that Ray started has an actor's."""
        names = list(self._asked.get("env_vars", ()))
        if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):
            names.append("PYTHONBREAKPOINT")
        if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or "RAY_RAYLET_PID" in os.environ:
            names += [*MASKS, *_OTHER_MASKS]
            if os.environ.get("OMP_NUM_THREADS") == "1":
                names.append("OMP_NUM_THREADS")
        given = {name: self.variables.get(name) for name in names}
        return {name: value for name, value in given.items() if value != os.environ.get(name)}

    def _path(self) -> list[str]:
        return list(filter(None, self.variables.get("PYTHONPATH", "").split(os.pathsep)))
