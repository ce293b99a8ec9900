"""Whether other processes can import a module, and what a reader does where the sender could not be sure.

Such a module's functions and classes travel by name, with a copy. A reader that has the same code takes its
own, so that it never has two versions of one class.
"""

import contextlib
import functools
import io
import itertools
import os
import pickle
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_workers_paths: set[tuple[str, ...]] = set()
_verdicts: dict[str, tuple[object, bool]] = {}  # by name: the module that was checked, and the verdict


def note_spawn() -> None:
    """Workers keep the `sys.path` of their spawn."""
    if (path := tuple(map(os.path.abspath, sys.path))) not in _workers_paths:
        _workers_paths.add(path)
        _verdicts.clear()


def is_importable(name: str, module: object) -> bool:
    """Whether every worker, given the name, would import this module."""
    if name.partition(".")[0] == "shoal":  # even where it is the driver's, and so on no path
        return True
    verdict = _verdicts.get(name)
    if verdict is None or verdict[0] is not module:
        paths = list(_workers_paths) or [tuple(sys.path)]
        is_found = (
            module is None or _is_native(module) or all(_is_found(name, module, path) for path in paths)
        )
        verdict = _verdicts[name] = module, is_found
    return verdict[1]


def origin_of(module: object) -> str | None:
    return getattr(getattr(module, "__spec__", None), "origin", None) or getattr(module, "__file__", None)


def checksum_of(origin: str | None) -> str | None:
    """Of the file's contents, since another host may have it in another folder."""
    import hashlib

    with contextlib.suppress(OSError), open(origin or "", "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return origin


class Copies:
    """A reader's side of one package in one pickle. They share a memo, and so their globals."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._unpickler = pickle.Unpickler(self._file)
        self._unread: list[bytes] = []

    def own_or_copy(self, module: str, name: str, checksum: str | None, copy: bytes | str) -> Any:
        """`copy` is a pickle, or why there is none. An empty name stands for the module."""
        if isinstance(copy, bytes):
            self._unread.append(copy)
        if own := _own_module(module, checksum):
            with contextlib.suppress(AttributeError):
                return functools.reduce(getattr, name.split("."), own) if name else own
        if isinstance(copy, str):
            from shoal._errors import Error

            raise Error(
                f"this process cannot import the sender's module {module!r}, and {name or 'it'} could not "
                f"be sent by value: {copy}. Put the module's folder on sys.path before the spawn."
            )
        start = self._file.tell()
        self._file.writelines(self._unread)
        self._file.seek(start)
        values = [self._unpickler.load() for _ in self._unread]
        self._unread.clear()
        return values[-1]


def _own_module(name: str, checksum: str | None) -> ModuleType | None:
    """Another module of that name is not imported, which would run it."""
    if name in sys.modules:
        return sys.modules[name] if checksum_of(origin_of(sys.modules[name])) == checksum else None
    package = name.rpartition(".")[0]
    try:
        spec = _find(name, list(import_module(package).__path__) if package else None, tuple(sys.path))
    except (ImportError, AttributeError):
        return None
    return import_module(name) if spec and checksum_of(spec.origin) == checksum else None


def _is_same_file(one: str | None, other: str | None) -> bool:
    return one == other or bool(one and other and os.path.realpath(one) == os.path.realpath(other))


def _is_native(module: object) -> bool:
    """It cannot be copied, so its name is all that can be sent."""
    origin = str(origin_of(module))
    return origin in ("built-in", "frozen") or origin.endswith(tuple(EXTENSION_SUFFIXES))


def _is_found(name: str, wanted: object, path: tuple[str, ...]) -> bool:
    folders = None
    for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
        module = wanted if prefix == name else sys.modules.get(prefix)
        origin, spec = origin_of(module), _find(prefix, folders, path)
        if spec is None:
            return folders is not None and origin is None  # then its package has made it
        is_stand_in = type(module) is not ModuleType and origin is None
        if not is_stand_in and not _is_same_file(spec.origin, origin):
            return False
        folders = list(
            getattr(module, "__path__", ()) if spec.origin else spec.submodule_search_locations or ()
        )
    return True


def _find(name: str, folders: list[str] | None, path: tuple[str, ...]) -> ModuleSpec | None:
    """As an import would, with `path` for `sys.path`. `folders` are those of the module's package."""
    for finder in list(sys.meta_path):
        places = path if finder is PathFinder and folders is None else folders
        with contextlib.suppress(ImportError, AttributeError, KeyError):
            if spec := finder.find_spec(name, places):
                return spec
    return None
