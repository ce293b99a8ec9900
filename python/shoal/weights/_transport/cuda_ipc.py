"""A push between GPUs of one host: receivers copy straight out of the senders' tensors."""

import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal import _core
from shoal._serde import arrays, cuda

from .._plan.description import Part
from .interface import box_of

_WHOLE = 1 << 62  # bytes of a segment


def _can_export(shard: Any) -> bool:
    return cuda.is_on_gpu(shard) and not arrays.has_pending_operation(shard)


def _copy_all(targets: list[Any], sources: list[Any]) -> None:
    """CUDA's batched copy is given only pairs that are alike.

    Older torch writes every target as the first one's dtype, and newer torch copies the whole batch one by
    one if a pair differs. It also lacks some dtypes, such as uint16.
    """
    torch = sys.modules["torch"]
    usual = torch.float32, torch.bfloat16, torch.float16
    batches: dict[tuple[Any, ...], tuple[list[Any], list[Any]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.dtype in usual and target.is_contiguous() and target.stride() == source.stride():
            batch = batches.setdefault((target.dtype, source.dtype, target.device, source.device), ([], []))
            batch[0].append(target)
            batch[1].append(source)
        else:
            target.copy_(source)
    for batch in batches.values():
        torch._foreach_copy_(*batch)


class IpcExporter:
    def __init__(self) -> None:
        self.why_not = ""
        self._frees: dict[Any, int | None] = {}
        self._handles: dict[tuple[int, int], cuda.IpcHandle] = {}

    def offer(self, tensors: Mapping[int, list[Any]]) -> tuple[list[int], bytes]:
        """Which of them it exports, and what an IpcImporter needs."""
        if not tensors:
            return [], b""
        exported = {number: shards for number, shards in tensors.items() if all(map(_can_export, shards))}
        self.why_not = cuda.why_no_ipc()
        if not exported or self.why_not:
            return [], b""
        every = [shard for shards in exported.values() for shard in shards]
        frees = {device: cuda.frees_so_far(device) for device in {shard.device for shard in every}}
        # An address may since have been freed, and given to another allocation.
        is_steady = frees == self._frees and None not in frees.values()
        self._frees, self._handles = frees, self._handles if is_steady else {}
        try:
            views = {
                number: [self._view_of(shard) for shard in shards] for number, shards in exported.items()
            }
        except RuntimeError as error:
            self.why_not = str(error)
            return [], b""
        arrays.synchronize(every)
        return list(exported), pickle.dumps((is_steady, views))

    def _view_of(self, shard: Any) -> cuda.View:
        storage = shard.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._handles:
            self._handles[key] = cuda.export(shard)
        return cuda.View.of(shard, self._handles[key])


class IpcImporter:
    """Opening a handle is slow, so it stays open. But an open handle keeps the sender's memory from being
    freed, so that is only while the sender is seen to leave its allocations alone between pushes."""

    def __init__(self, part: Part) -> None:
        self.why_not = ""
        self.bytes_moved = 0
        self._part = part
        self._notes: list[bytes] = []
        self._declined: list[int] = []
        self._is_steady = False
        self._storages: dict[cuda.IpcHandle, Any] = {}
        self._sources: dict[int, list[tuple[Any, _core.Segment]]] = {}  # by tensor

    def open(self, notes: list[bytes], is_on_gpu: bool) -> list[int]:
        """Returns the senders whose offers it cannot read."""
        self.bytes_moved = 0
        if notes == self._notes:
            return self._declined
        self.close()
        self._is_steady, self._declined = True, []
        for source, note in enumerate(notes):
            if note and not (is_on_gpu and self._open_sender(source, *pickle.loads(note))):
                self._declined.append(source)
        self._notes = notes
        return self._declined

    def copy(self, tensors: Iterable[int], shards_of: Callable[[int], list[Any]]) -> None:
        targets, sources = [], []
        for tensor in filter(self._sources.__contains__, tensors) if self._sources else ():
            shards = shards_of(tensor)
            for source, (_, _, _, shard, offset, extent, _, size) in self._sources[tensor]:
                targets.append(box_of(shards[shard], offset, extent))
                sources.append(source)
                self.bytes_moved += size
        if targets:
            arrays.synchronize(targets)  # the user's streams may still be reading the old weights
            with sys.modules["torch"].inference_mode():
                _copy_all(targets, sources)
            arrays.synchronize([*targets, *sources])

    def finish(self) -> None:
        if not self._is_steady:
            self.close()

    def close(self) -> None:
        self._notes, self._storages, self._sources = [], {}, {}

    def _open_sender(self, source: int, is_steady: bool, views: dict[int, list[cuda.View]]) -> bool:
        found = []
        for segment in self._part.plan.segments(source, self._part.targets[self._part.index], _WHOLE):
            tensor, shard, offset, _, _, extent, _, _ = segment
            if tensor in views:
                view = views[tensor][shard]
                try:
                    if view.storage not in self._storages:
                        self._storages[view.storage] = cuda.open_storage(view.storage)
                except RuntimeError as error:
                    self.why_not, self._is_steady = str(error), False
                    return False
                found.append((box_of(view.onto(self._storages[view.storage]), offset, extent), segment))
        self._is_steady = self._is_steady and is_steady
        for box, segment in found:
            self._sources.setdefault(segment[0], []).append((box, segment))
        return True
