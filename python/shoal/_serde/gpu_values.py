"""Large CUDA tensors in arguments and results.

They are values like any other. The sender takes a snapshot on the device, and keeps it for as long as any
process holds the message. Each reader copies it into memory of its own, on its current GPU.
"""

import os
import sys
import threading
import time
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._net.run_network import RunNetwork

from . import arrays, cuda

_SMALLEST = 1 << 20  # opening a handle costs more than staging less than this
_SWEEP_SECONDS = 0.1
_EXPANDABLE = "with expandable_segments, their readers would need pidfd_getfd, which containers may forbid"

_snapshots: dict[bytes, Any] = {}
_watched: list[tuple[_core.BlobWatch, list[bytes]]] = []
_is_sweeping = False
_lock = threading.Lock()

SnapshotRef = tuple[bytes, cuda.View]


def is_worth_exporting(tensor: Any, folder: str) -> bool:
    """`folder` is the run's."""
    if not cuda.is_on_gpu(tensor) or tensor.nbytes < _SMALLEST:
        return False
    if why := "the run has several hosts" if RunNetwork.of(folder) else cuda.why_no_ipc():
        cuda.say_staged("GPU tensors in calls", why)
    return not why


class GpuSnapshots:
    """The snapshots of one message."""

    def __init__(self) -> None:
        self.snapshots: dict[bytes, Any] = {}

    def export(self, tensor: Any) -> SnapshotRef | None:
        """None if it must be staged after all."""
        arrays.make_readable([tensor])
        if not self.snapshots:
            with _lock:  # between two sweeps, a fast sender could fill the GPU
                _free_finished()
        try:
            snapshot = tensor.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
            view = cuda.View.of(snapshot, cuda.export(snapshot))
        except RuntimeError as error:  # also for want of GPU memory
            cuda.say_staged("GPU tensors in calls", error)
            return None
        if view.storage.is_expandable:  # a reader that could not open it would have no other way
            cuda.say_staged("GPU tensors in calls", _EXPANDABLE)
            return None
        key = os.urandom(12)
        self.snapshots[key] = snapshot
        return key, view

    def keep_for(self, blob: _core.Blob) -> None:
        global _is_sweeping
        arrays.synchronize(self.snapshots.values())
        with _lock:
            _snapshots.update(self.snapshots)
            _watched.append((blob.watch(), list(self.snapshots)))
            if not _is_sweeping:
                _is_sweeping = True
                threading.Thread(target=_sweep, name="shoal-gpu-values", daemon=True).start()


def _sweep() -> None:
    """Runs only while there are snapshots, so that an idle worker frees them too."""
    global _is_sweeping
    while True:
        time.sleep(_SWEEP_SECONDS)
        with _lock:
            _free_finished()
            if not _watched:
                _is_sweeping = False
                return


def _free_finished() -> None:
    for entry in [entry for entry in _watched if entry[0].is_over()]:
        _watched.remove(entry)
        for key in entry[1]:
            del _snapshots[key]


def receive(reference: SnapshotRef, requires_grad: bool) -> Any:
    key, view = reference
    snapshot = _snapshots.get(key)  # a process cannot open its own handle
    if snapshot is None:
        try:
            snapshot = view.onto(_open(view.storage))
        except (RuntimeError, AssertionError) as error:  # the second is torch's for a build without CUDA
            raise Error(
                f"a GPU tensor could not be read from its sender's memory: {error}\n"
                "The sender may have ended, or this process cannot reach that GPU. "
                "SHOAL_GPU_IPC=0 in the sender stages such tensors."
            ) from None
    own = snapshot.to(arrays.CURRENT_GPU, copy=True)
    arrays.synchronize([own])
    return own.requires_grad_(requires_grad)


def _open(handle: cuda.IpcHandle) -> Any:
    """A context on the sender's GPU takes memory there, so that is only for want of peer access."""
    current = cuda.gpu_among((), handle.gpu)
    try:
        return cuda.open_storage(handle, current)
    except RuntimeError:
        senders = cuda.gpu_among([current, *range(sys.modules["torch"].cuda.device_count())], handle.gpu)
        if senders == current:
            raise
        return cuda.open_storage(handle, senders)
