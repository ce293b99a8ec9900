"""A stand-in for CUDA, on which all of Shoal's own code for GPUs runs unchanged, and so do the tests.

A "GPU" tensor is a CPU tensor whose storage is marked. It is as strict as CUDA where Shoal could go wrong:
devices do not mix, the host cannot read its address, work on a side stream is done only when waited for,
and a process cannot open its own handle. It says nothing of what CUDA itself does.
"""

import contextlib
import os
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Tensor = torch.Tensor

_UNMAPPED = 1 << 56  # added to a GPU tensor's address
_ACROSS_DEVICES = Tensor.copy_, Tensor.__getitem__, Tensor.__setitem__, torch._nested_view_from_jagged
_NOT_BATCHED = torch.uint16, torch.uint32, torch.uint64


def _storage_of(tensor):
    return (tensor._values if tensor.layout is torch.jagged else tensor).untyped_storage()


def _gpu_of(tensor):
    """Its index, or None."""
    return getattr(_storage_of(tensor), "gpu", None)


class StandIn(TorchFunctionMode):
    def __init__(self, uuids=("first",), current=0):
        super().__init__()
        self.uuids, self.current = uuids, current
        self.side_stream = []  # of functions
        self._allocated = self._frees = 0
        self._counted = {}  # torch keeps what it has exported until its count is released

    @contextlib.contextmanager
    def installed(self):
        """In this thread, and in those that start meanwhile."""

        def run(thread, run=threading.Thread.run):
            with self:
                run(thread)

        with (
            mock.patch.multiple(
                torch.cuda,
                init=self._init,
                device_count=lambda: len(self.uuids),
                current_device=lambda: self.current,
                get_device_properties=lambda index: SimpleNamespace(uuid=self.uuids[index]),
                synchronize=self._synchronize,
                memory_allocated=lambda: self._allocated,
                memory_stats=lambda device: {"num_device_free": self._frees},
            ),
            mock.patch.multiple(
                torch.UntypedStorage,
                _share_cuda_=lambda storage: self._export(storage),
                _new_shared_cuda=self._open,
                _release_ipc_counter_cuda=self._release,
            ),
            mock.patch.object(threading.Thread, "run", run),
            self,
        ):
            yield self

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (Tensor.to, Tensor.cpu):
            return self._move(args[0], *(args[1:] if function is Tensor.to else ["cpu"]), **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        gpus = [_gpu_of(tensor) for tensor in tensors]
        gpu = next((gpu for gpu in gpus if gpu is not None), None)
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = self._index_of(kwargs["device"]), "cpu"
        elif gpu is None:
            return function(*args, **kwargs)

        if function == Tensor.device.__get__:
            return torch.device("cuda", gpu)
        if function in (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__):
            return function == Tensor.is_cuda.__get__
        if function is Tensor.data_ptr:
            return (address := args[0].data_ptr()) and address + _UNMAPPED
        if function is Tensor.numpy:
            raise TypeError("can't convert a GPU tensor to numpy")
        if function is torch._foreach_copy_:
            if len({target.dtype for target in args[0]}) > 1 or args[0][0].dtype in _NOT_BATCHED:
                raise NotImplementedError("CUDA's batched copy is wrong or missing for these dtypes")
        elif function not in _ACROSS_DEVICES:
            places = {its for tensor, its in zip(tensors, gpus, strict=True) if tensor.ndim}
            if len(places) > 1:
                raise RuntimeError(f"{function} expected all tensors to be on the same device")

        result = function(*args, **kwargs)
        for made in tree_leaves(result):
            if isinstance(made, Tensor) and not any(made is tensor for tensor in tensors):
                self._place(_storage_of(made), gpu)
        return result

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        gpu = self._index_of(device) if device else _gpu_of(tensor)
        if gpu != _gpu_of(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes():
            os.abort()  # CUDA would be broken from here on
        moved = tensor.to(dtype or tensor.dtype, copy=copy or gpu != _gpu_of(tensor))
        self._place(moved.untyped_storage(), gpu)
        return moved

    def _index_of(self, device):
        if (device := torch.device(device)).type != "cuda":
            return None
        self._init()
        if (index := self.current if device.index is None else device.index) >= len(self.uuids):
            raise RuntimeError("invalid device ordinal")
        return index

    def _place(self, storage, gpu):
        if gpu is not None and not hasattr(storage, "gpu"):
            storage.gpu = gpu
            self._allocated += storage.nbytes()
            weakref.finalize(storage, self._forget, storage.nbytes())

    def _forget(self, size):
        self._allocated -= size

    def _init(self):
        if not self.uuids:
            raise RuntimeError("No CUDA GPUs are available")

    def _synchronize(self, device=None):
        while self.side_stream:
            self.side_stream.pop(0)()

    def _export(self, storage):
        """The handle is that of torch's own shared memory."""
        if not storage.is_shared():
            self._count_free()  # it is about to move
            weakref.finalize(storage, self._count_free)
        file, size = storage.share_memory_()._share_fd_cpu_()
        handle = f"{os.getpid()} {file} {os.fstat(file).st_ino}".encode()
        self._counted[id(storage)] = storage
        return storage.gpu, handle, size, 0, b"counter", id(storage), b"", False

    def _release(self, counter, offset):
        del self._counted[offset]

    def _count_free(self):
        self._frees += 1

    def _open(self, gpu, handle, size, offset, counter, counter_offset, event, needs_event):
        pid, file, inode = map(int, handle.split())
        path = f"/proc/{pid}/fd/{file}"
        if pid == os.getpid():
            raise RuntimeError("invalid device context")
        if not os.path.exists(path) or os.stat(path).st_ino != inode:
            raise RuntimeError("invalid resource handle")
        storage = torch.UntypedStorage.from_file(path, True, size)
        storage.gpu = gpu
        return storage
