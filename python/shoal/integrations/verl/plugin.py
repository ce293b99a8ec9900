"""The `verl.plugins` entry point, which adds the checkpoint engine "shoal".

verl loads this in every process that imports it, whatever its version and whichever backend it will choose.
Its registry takes seconds to import and loads GPU libraries, so this waits until verl itself imports that.
"""

import contextlib
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from . import _require_verl

_PACKAGE = "verl.checkpoint_engine"


def _register(package: ModuleType) -> None:
    try:
        _require_verl()
        import_module("._engine", __package__)
    except Exception as error:
        reason = error

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise reason

        # Only those who choose this backend hear of it.
        with contextlib.suppress(Exception):
            stand_in = type("Unfit", (), {"__init__": refuse, "build_topology": refuse})
            package.CheckpointEngineRegistry.register("shoal")(stand_in)


class _AfterImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != _PACKAGE or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _PACKAGE:
                _register(module)

        loader.exec_module = execute_and_register
        return spec


if _PACKAGE in sys.modules:
    _register(sys.modules[_PACKAGE])
else:
    sys.meta_path.insert(0, _AfterImport())
