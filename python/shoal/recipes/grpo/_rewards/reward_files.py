"""Loads the files that `--reward`, `--tools`, `--environment` and `--agent` name."""

import functools
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._options import suggestion


def find(reference: str, kind: str = "function, class or list") -> Any:
    """What FILE.py:NAME names."""
    file, _, name = reference.rpartition(":")
    module = _imported(file)
    if (found := getattr(module, name, None)) is None or (kind == "function" and not callable(found)):
        raise BadInput(f"{file} has no {kind} {name!r}{suggestion(name, vars(module))}")
    return found


def load(reference: str) -> Callable[..., Any]:
    return find(reference, "function")  # type: ignore[no-any-return]


@functools.cache  # functions of one file share what it loads
def _imported(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    spec = importlib.util.spec_from_file_location(
        path.stem if path.stem not in sys.modules else "_reward", path
    )
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise BadInput(f"cannot load {place}: {type(error).__name__}: {error}") from None
    return module


def digests(rewards: list[str], modules: Iterable[str]) -> dict[str, str]:
    loaded = (str(getattr(sys.modules[name], "__file__", "")) for name in sorted(modules))
    imported = [Path(file) for file in loaded if file.endswith(".py") and "-packages/" not in file]
    files = []  # named as the user would, so that a project can move
    for file in (Path(reward.rpartition(":")[0]) for reward in rewards):
        folder = file.parent.expanduser().resolve()
        files += [file, *(file.parent / one.relative_to(folder) for one in imported if folder in one.parents)]
    return {str(file): hashlib.sha256(file.expanduser().read_bytes()).hexdigest() for file in files}
