"""A stand-in for CUDA, on which all of Shoal's own code for GPUs runs unchanged, and so do the tests.

A "GPU" tensor is a CPU tensor whose storage is marked. It is as strict as CUDA where Shoal could go wrong:
devices do not mix, the host cannot read its address, a freed address is used again, and a process cannot
open its own handle. Other processes see a copy between GPU tensors only once its own process has waited for
it, and work on a side stream waits for `synchronize`. It says nothing of what CUDA itself does.
"""

import collections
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

_UNMAPPED = range(1 << 56, 1 << 57, 1 << 32)  # the addresses of GPU storages
_HOST_ADDRESS = torch.UntypedStorage.data_ptr
# They read no element, so they do not wait for the stream. Nor do attributes.
_ONLY_DESCRIBE = {
    *("__get__", "data_ptr", "untyped_storage", "storage_offset", "size", "stride", "numel", "element_size"),
    *("is_contiguous", "is_conj", "is_neg", "detach", "view", "as_strided", "narrow"),
}
_ACROSS_DEVICES = Tensor.copy_, Tensor.__getitem__, Tensor.__setitem__, torch._nested_view_from_jagged
_NOT_BATCHED = torch.uint16, torch.uint32, torch.uint64


def _storage_of(tensor):
    return (tensor._values if tensor.layout is torch.jagged else tensor).untyped_storage()


def _gpu_of(tensor):
    """Its index, or None."""
    return getattr(_storage_of(tensor), "gpu", None)


def _address_of(storage):
    return _HOST_ADDRESS(storage) and getattr(storage, "address", _HOST_ADDRESS(storage))


class StandIn(TorchFunctionMode):
    def __init__(self, uuids=("first",), current=0):
        super().__init__()
        self.uuids, self.current = uuids, current
        self.side_stream = []  # of functions
        self._stream, self._stream_lock = collections.deque(), threading.RLock()  # of targets and sources
        self._new_addresses, self._freed_addresses = iter(_UNMAPPED), collections.defaultdict(list)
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
                data_ptr=_address_of,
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
            storage = _storage_of(args[0])
            return (address := args[0].data_ptr()) and address - _HOST_ADDRESS(storage) + _address_of(storage)
        if function is Tensor.numpy:
            raise TypeError("can't convert a GPU tensor to numpy")
        if function is torch._foreach_copy_:
            if len({target.dtype for target in args[0]}) > 1 or args[0][0].dtype in _NOT_BATCHED:
                raise NotImplementedError("CUDA's batched copy is wrong or missing for these dtypes")
        elif function not in _ACROSS_DEVICES:
            places = {its for tensor, its in zip(tensors, gpus, strict=True) if tensor.ndim}
            if len(places) > 1:
                raise RuntimeError(f"{function} expected all tensors to be on the same device")

        can_wait = None not in gpus and not any(one.requires_grad or one.is_nested for one in tensors)
        result = self._launch(function, args, kwargs, can_wait)
        for made in tree_leaves(result):
            if isinstance(made, Tensor) and not any(made is tensor for tensor in tensors):
                self._place(_storage_of(made), gpu)
        return result

    def _launch(self, function, args, kwargs, can_wait):
        """Copies are queued. Whatever else needs the elements comes after them, as on one stream."""
        if can_wait and function is Tensor.clone:
            target = torch.empty_like(args[0], **kwargs)
            target.untyped_storage().fill_(255)
            self._stream.append((target, args[0]))
            return target
        if can_wait and function is Tensor.copy_:
            self._stream.append(args[:2])
            return args[0]
        if can_wait and function is torch._foreach_copy_:
            self._stream.extend(zip(*args, strict=True))
            return args[0]
        if function.__name__ not in _ONLY_DESCRIBE:
            self._drain()
        return function(*args, **kwargs)

    def _drain(self):
        with self._stream_lock, torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._stream:
                Tensor.copy_(*self._stream.popleft())

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        gpu = self._index_of(device) if device else _gpu_of(tensor)
        if gpu != _gpu_of(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes():
            os.abort()  # CUDA would be broken from here on
        if _gpu_of(tensor) is not None:
            self._drain()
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
            freed = self._freed_addresses[storage.nbytes()]
            storage.gpu, storage.address = gpu, freed.pop() if freed else next(self._new_addresses)
            self._allocated += storage.nbytes()
            weakref.finalize(storage, self._forget, storage.nbytes(), storage.address)

    def _forget(self, size, address):
        self._allocated -= size
        self._freed_addresses[size].append(address)

    def _init(self):
        if not self.uuids:
            raise RuntimeError("No CUDA GPUs are available")

    def _synchronize(self, device=None):
        self._drain()
        while self.side_stream:
            self.side_stream.pop(0)()
        self._drain()

    def _export(self, storage):
        """The handle is that of torch's own shared memory."""
        if not storage.is_shared():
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
        storage.gpu, storage.address = gpu, next(self._new_addresses)
        return storage
