"""Runs code on tensors without elements, to learn which of its results are plain boxes of its inputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten


@dataclass(frozen=True)
class Box:
    """Where a view lies in one of the inputs."""

    key: Any
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    axes: tuple[int | None, ...]
    """The input's axis for each of the view's, or None where that has length 1."""

    def overlaps(self, other: Box) -> bool:
        spans = zip(self.offset, self.extent, other.offset, other.extent, strict=True)
        return self.key == other.key and all(
            a < b + b_size and b < a + a_size for a, a_size, b, b_size in spans
        )

    def with_input_axes(self, view: Tensor) -> Tensor:
        strides = dict(zip(self.axes, view.stride(), strict=True))
        return view.as_strided(self.extent, [strides.get(axis, 1) for axis in range(len(self.extent))])

    def with_view_axes(self, part: Tensor) -> Tensor:
        sizes = [1 if axis is None else part.size(axis) for axis in self.axes]
        return part.as_strided(sizes, [1 if axis is None else part.stride(axis) for axis in self.axes])


def coverage(shape: Sequence[int], boxes: Sequence[Box]) -> float:
    """The least share of any index along the first axis that the boxes cover. They may overlap."""
    if 0 in shape:
        return 1
    edges = [
        sorted({0, size}.union(*((box.offset[axis], box.offset[axis] + box.extent[axis]) for box in boxes)))
        for axis, size in enumerate(shape)
    ]
    cells = np.zeros([len(along) - 1 for along in edges], dtype=np.int64)
    for box in boxes:
        spans = zip(edges, box.offset, box.extent, strict=True)
        cells[tuple(slice(along.index(start), along.index(start + size)) for along, start, size in spans)] = 1
    for along in reversed(edges[1:]):
        cells = cells @ np.diff(along)
    return int(cells.min()) / math.prod(shape[1:])


@dataclass(frozen=True)
class _Storage:
    tensor: Tensor  # spans it, and keeps its address from being used again
    keys: frozenset[Hashable]  # the inputs that its elements come from
    box: Box | None


class Tracer(TorchDispatchMode):
    """No operation on a traced tensor writes to a real one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: list[tuple[Box, Box, Tensor]] = []
        """What was copied, and where to: as a box, and as a view of the destination."""
        self.fills: list[tuple[Box, Tensor, float]] = []
        """The parts of destinations that were set to a constant, as padding is."""
        self.computed: list[frozenset[Hashable]] = []
        """The inputs of each other operation."""
        self._storages: dict[int, _Storage] = {}
        self._destinations: set[Hashable] = set()

    def follow(self, key: Hashable, meta: Tensor, *, is_destination: bool = False) -> Tensor:
        box = Box(key, (0,) * meta.ndim, tuple(meta.shape), tuple(range(meta.ndim)))
        self._storages[_address(meta)] = _Storage(meta.data, frozenset([key]), box)
        if is_destination:
            self._destinations.add(key)
        return meta

    def keys_of(self, tensor: Tensor) -> frozenset[Any]:
        storage = self._storage_of(tensor)
        return storage.keys if storage else frozenset()

    def box_of(self, view: Tensor) -> Box | None:
        storage = self._storage_of(view)
        if not (storage and storage.box and view.dtype == storage.tensor.dtype):
            return None
        base, box = storage.tensor, storage.box
        by_stride = {base.stride(axis): axis for axis in range(base.ndim) if base.size(axis) > 1}
        offset, extent, rest = list(box.offset), [1] * len(box.extent), int(view.storage_offset())
        for stride, axis in sorted(by_stride.items(), reverse=True):
            start, rest = divmod(rest, stride)
            offset[_known(box.axes[axis])] += start
        axes: list[int | None] = []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            if size == 1:
                axes.append(None)
                continue
            if stride not in by_stride:
                return None
            axis = _known(box.axes[by_stride.pop(stride)])
            if offset[axis] + size > box.offset[axis] + box.extent[axis]:
                return None
            axes.append(axis)
            extent[axis] = size
        return Box(box.key, tuple(offset), tuple(extent), tuple(axes))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [] if func.is_view else [one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)]
        keys = frozenset().union(*map(self.keys_of, tensors))
        if not keys:
            return func(*args, **kwargs)
        if func in (_aten.fill_.Scalar, _aten.zero_.default) and self._note_fill(*args):
            return args[0]
        if func is _aten.copy_.default and self._note_copy(*args[:2]):
            return args[0]
        box = None
        if func in (_aten.clone.default, _aten._to_copy.default) and not keys & self._destinations:
            box = self.box_of(args[0])
        if box is None:
            self.computed.append(keys)
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        on_meta, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        result = func(*on_meta, **kwargs)
        if func._schema.is_mutable:
            if storage := self._storage_of(args[0]):
                self._storages[_address(args[0])] = _Storage(storage.tensor, keys, None)
            return args[0]
        for made in filter(torch.is_tensor, tree_leaves(result)):
            self._storages.setdefault(_address(made), _Storage(made, keys, box))
        return result

    def _note_copy(self, into: Tensor, source: Tensor) -> bool:
        box, place = self.box_of(source), self.box_of(into)
        if not (box and place and into.shape == source.shape):
            return False
        if box.key in self._destinations or place.key not in self._destinations:
            return False
        self.copies.append((box, place, into.data))
        return True

    def _note_fill(self, part: Tensor, value: float = 0) -> bool:
        if not part.numel():
            return True
        place = self.box_of(part)
        if not (place and place.key in self._destinations):
            return False
        self.fills.append((place, part.data, value))
        return True

    def _storage_of(self, tensor: Tensor) -> _Storage | None:
        return self._storages.get(_address(tensor)) if tensor.is_meta else None


@contextlib.contextmanager
def tracing() -> Iterator[Tracer]:
    # In inference mode, `to` and `contiguous` would not show whether they copy.
    with torch.inference_mode(False), torch.no_grad(), Tracer() as tracer:
        yield tracer


def _address(meta: Tensor) -> int:
    return int(meta.untyped_storage()._cdata)


def _known(axis: int | None) -> int:
    assert axis is not None, "an axis that is longer than 1 is one of the input's"
    return axis
