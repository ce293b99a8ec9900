"""Copies an environment at its episode's end, for the rewards, which run in another process."""

import contextlib
import functools
import inspect
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from shoal.recipes.grpo._rewards.reward_files import find

_LARGEST = 1 << 20  # bytes of an attribute. One that holds a data set or a model is no episode's state.


def snapshot(environment: Any, reference: str) -> Callable[[], Any]:
    """What makes an instance of the same class, with those attributes that can be pickled."""
    kind = type(environment)
    slots = [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]
    attributes = {}
    for name in *getattr(environment, "__dict__", ()), *slots:
        with contextlib.suppress(Exception):  # as for a lock or a connection
            attributes[name] = _pickled(getattr(environment, name))
    try:
        pickled_kind = _pickled(kind)
    except (AttributeError, pickle.PicklingError):  # it was defined inside its factory
        pickled_kind = _pickled(types.SimpleNamespace)
    return functools.partial(_restored, reference, kind.__module__, pickled_kind, attributes)


def _restored(reference: str, module: str, pickled_kind: bytes, attributes: dict[str, bytes]) -> Any:
    if module not in sys.modules:
        find(reference)
    kind = pickle.loads(pickled_kind)
    environment = kind.__new__(kind)
    for name, value in attributes.items():
        with contextlib.suppress(Exception):
            object.__setattr__(environment, name, pickle.loads(value))
    return environment


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise OverflowError
        return super().write(data)


def _pickled(value: Any) -> bytes:
    pickle.dump(value, file := _Bounded(), pickle.HIGHEST_PROTOCOL)
    return file.getvalue()
