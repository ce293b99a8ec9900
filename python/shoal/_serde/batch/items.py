"""Rows that each have a blob of their own, as a take's items and the results of `all` do."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from shoal import _core

from .. import arrays
from .cutting import as_costs
from .flat import field_of

_LARGEST_NUMBER = 16  # bytes: a cost may be an array of one element


def load_all(blobs: list[_core.Blob]) -> list[Any]:
    _core.fetch([(blob, [(0, len(blob))]) for blob in blobs if not blob.is_here])  # from all hosts at once
    return list(_core.without_collecting(lambda: [blob.load() for blob in blobs]))


def costs_of(blobs: list[_core.Blob], name: str) -> list[float]:
    """Reads each item's pickle, and its arrays only if the cost cannot be had without them."""
    _core.fetch_outlines(blobs, _LARGEST_NUMBER)
    costs, unknown = [0.0] * len(blobs), []
    for row, blob in enumerate(blobs):
        try:
            [costs[row]] = as_costs([field_of(_Outline(blob).load(), name, row)])
        except Exception:  # a real fault shows again below
            unknown.append(row)
    for row in unknown:
        [costs[row]] = as_costs([field_of(blobs[row].load(), name, row)])
    return costs


class _Unread:
    """Stands for an array. Whatever tries to use it fails."""


class _Outline(pickle.Unpickler):
    """The same on every rank, wherever the item lies, so that all make the same plan."""

    def __init__(self, blob: _core.Blob) -> None:
        head, buffers = blob.outline(_LARGEST_NUMBER)
        super().__init__(io.BytesIO(head), buffers=[_Unread() if one is None else one for one in buffers])

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("shoal._serde.gpu_values", "receive"):
            return lambda *_: _Unread()
        if (module, name) == (arrays.__name__, arrays.from_buffer.__name__):
            return functools.partial(_if_read, arrays.from_buffer)
        found = super().find_class(module, name)
        return functools.partial(_if_read, found) if (module, name) == ("numpy", "ndarray") else found


def _if_read(make: Callable[..., Any], *arguments: Any) -> Any:
    return arguments[-1] if isinstance(arguments[-1], _Unread) else make(*arguments)
