"""Results that lie on other hosts, of which only the rows that a rank gets cross the network.

That takes plain containers. Any other class may read its arrays as it is rebuilt, so its result comes whole.
"""

import bisect
import functools
import gc
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shoal import _core

from .. import arrays, unpickling
from .columns import Column
from .joining import Answer
from .structure import Opaque, Skeleton

_CONTAINERS = (dict, list, tuple, set, frozenset)


class _Unpickler(pickle.Unpickler):
    def __init__(self, head: bytearray, buffers: list[Any], fetch_all: Callable[[], object]) -> None:
        super().__init__(io.BytesIO(head), buffers=buffers)
        self._fetch_all = fetch_all

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is arrays.from_buffer:
            return functools.partial(_array, self._fetch_all)
        is_harmless = any(found is known for known in (unpickling.identity, unpickling.unmarked, Answer))
        if not is_harmless and (module, name) not in (("numpy", "ndarray"), ("numpy", "dtype")):
            self._fetch_all()
        return found


def _array(fetch_all: Callable[[], object], fields: tuple[Any, ...], buffer: Any) -> Any:
    if arrays.Spec(*fields).device not in (None, "cpu"):
        fetch_all()
    return arrays.from_buffer(fields, buffer)


class RemoteResults:
    def __init__(self, blobs: list[_core.Blob]) -> None:
        self._blobs = blobs
        self._arrays: list[tuple[int, int, int, int]] = []  # address, size, blob, and offset there
        self.values = [self._open(index, blob) for index, blob in enumerate(blobs)]
        self._arrays.sort()

    def fetch(self, columns: Iterable[Column], skeleton: Skeleton) -> None:
        """These rows, and the skeleton's values, can then be read."""
        if not self._arrays:
            return
        parts: dict[int, list[tuple[int, int]]] = {}
        for address, size in _memory_of(columns, skeleton):
            start, length, blob, offset = self._arrays[bisect.bisect(self._arrays, (address + 1,)) - 1]
            if start <= address < start + length:
                parts.setdefault(blob, []).append((offset + address - start, size))
        _core.fetch([(self._blobs[blob], some) for blob, some in parts.items()])

    def _open(self, index: int, blob: _core.Blob) -> Any:
        if (opened := blob.open_unfetched()) is None:
            return blob.load()
        head, buffers, offsets = opened
        for buffer, offset in zip(buffers, offsets, strict=True):
            self._arrays.append((_core.address_of(buffer), memoryview(buffer).nbytes, index, offset))
        fetch_all = functools.cache(lambda: _core.fetch([(blob, [(0, len(blob))])]))
        return _core.without_collecting(_Unpickler(head, buffers, fetch_all).load)


def _memory_of(columns: Iterable[Column], skeleton: Skeleton) -> Iterator[tuple[int, int]]:
    values = list(_values_in(skeleton))
    for column in columns:
        for piece, start, count in column.runs:
            rows = column.pieces[piece]
            if isinstance(rows, list) or arrays.is_dense(rows):
                values.append(rows[start : start + count])
    seen: set[int] = set()
    while values:
        for array in filter(arrays.is_dense, values):
            yield array.ctypes.data if arrays.is_ndarray(array) else array.data_ptr(), array.nbytes
        containers = {id(value): value for value in values if isinstance(value, _CONTAINERS)}
        values = gc.get_referents(*(value for key, value in containers.items() if key not in seen))
        seen.update(containers)


def _values_in(skeleton: Skeleton) -> Iterator[Any]:
    if isinstance(skeleton, Opaque):
        yield skeleton.value
    elif skeleton is not None:
        for child in skeleton.children.values():
            yield from _values_in(child)
