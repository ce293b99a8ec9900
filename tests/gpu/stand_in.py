"""A stand-in for CUDA, on which all of Shoal's own code for GPUs runs unchanged, and so do the tests.

A "GPU" tensor is a CPU tensor whose storage is marked. It is as strict as CUDA where Shoal could go wrong:
devices do not mix, the host cannot read its address, and a freed address is used again for another
allocation. A handle cannot be opened in its own process, without peer access, or for expandable segments
without pidfd_getfd. Other processes see a copy between GPU tensors only once its own process has waited for
it, and work on a side stream waits for `synchronize`. It says nothing of what CUDA itself does.
"""

import collections
import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shoal._serde import allocations

Tensor = torch.Tensor

_UNMAPPED = range(1 << 56, 1 << 57, 1 << 32)  # the addresses of GPU storages
_HOST_ADDRESS = torch.UntypedStorage.data_ptr
_HOST_RESIZE = torch.UntypedStorage.resize_
_UNOWNED = torch._C._construct_storage_from_data_pointer
_PAGE = 1 << 20  # of expandable segments
# They read no element, so they do not wait for the stream. Nor do attributes.
_ONLY_DESCRIBE = {
    *("__get__", "data_ptr", "untyped_storage", "storage_offset", "size", "stride", "numel", "element_size"),
    *("is_contiguous", "is_conj", "is_neg", "detach", "view", "as_strided", "narrow", "empty", "set_"),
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


def _host_memory_of(storage):
    """Handles are those of torch's own shared memory, so it moves there before anything points to it."""
    return _UNOWNED(_HOST_ADDRESS(storage.share_memory_()), torch.device("cpu"), storage.nbytes())


class StandIn(TorchFunctionMode):
    def __init__(self, uuids=("first",), current=0):
        super().__init__()
        self.uuids, self.current = uuids, current
        self.side_stream = []  # of functions
        self.reset()
        self._stream, self._stream_lock = collections.deque(), threading.RLock()  # of targets and sources
        self._new_addresses, self._freed_addresses = iter(_UNMAPPED), collections.defaultdict(list)
        self._allocated = self._frees = 0
        self._owners, self._ids = weakref.WeakValueDictionary(), itertools.count(1)  # storages by address
        self._aliases = collections.defaultdict(weakref.WeakSet)  # storages that own nothing, by address
        self._counted = {}  # torch keeps what it has exported until its count is released

    def reset(self):
        """What tests set and read."""
        self.has_peer_access = self.has_pidfd_getfd = self.may_pin = True
        self.is_expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        self.contexts = set()  # the GPUs on which it has opened handles
        self.counts = collections.Counter()  # bytes "down", "down to pinned" and "up"; buffers "pinned"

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
                resize_=lambda storage, size: self._resize(storage, size),
                _share_cuda_=lambda storage: self._export(storage),
                _new_shared_cuda=self._open,
                _release_ipc_counter_cuda=self._release,
            ),
            mock.patch.object(torch._C, "_construct_storage_from_data_pointer", self._alias),
            mock.patch.object(allocations, "_driver", return_value=self),
            mock.patch.object(threading.Thread, "run", run),
            self,
        ):
            yield self

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (Tensor.to, Tensor.cpu):
            return self._move(args[0], *(args[1:] if function is Tensor.to else ["cpu"]), **kwargs)
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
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

        if function is Tensor.copy_:
            self._count_copy(*args[:2])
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
        self._count_copy(moved, tensor)
        return moved

    def _count_copy(self, target, source):
        if _gpu_of(target) is None and _gpu_of(source) is not None:
            self.counts["down to pinned" if hasattr(_storage_of(target), "is_locked") else "down"] += (
                target.nbytes
            )
        elif _gpu_of(target) is not None and _gpu_of(source) is None:
            self.counts["up"] += target.nbytes

    def _pin(self, tensor):
        if not self.may_pin:
            raise RuntimeError("CUDA error: out of memory")
        self.counts["pinned"] += 1
        tensor.untyped_storage().fill_(255).is_locked = True
        return tensor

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
            storage.id, self._owners[storage.address] = next(self._ids), storage
            self._allocated += storage.nbytes()
            storage.free = weakref.finalize(storage, self._forget, storage.nbytes(), storage.address)
            for alias in list(self._aliases.get(storage.address, ())):
                alias._swap_data_ptr_(_host_memory_of(storage))

    def _forget(self, size, address):
        self._allocated -= size
        self._frees += 1
        self._owners.pop(address, None)
        self._freed_addresses[size].append(address)

    def _resize(self, storage, size):
        """Its elements are lost, which is all that offloading needs."""
        if not hasattr(storage, "gpu"):
            return _HOST_RESIZE(storage, size)
        self._drain()
        storage.free()
        for each in 0, size:
            storage._swap_data_ptr_(torch.UntypedStorage(each))
        self._place(storage, vars(storage).pop("gpu"))
        return storage

    def _alias(self, address, device, size):
        owner = self._owners[address]
        assert (device.index, size) == (owner.gpu, owner.nbytes())
        alias = _host_memory_of(owner)
        alias.gpu, alias.address = owner.gpu, address
        self._aliases[address].add(alias)
        return alias

    def cuPointerGetAttributes(self, count, attributes, places, address):
        start = address.value - address.value % _UNMAPPED.step
        values = dict.fromkeys([7, 18, 19, 20], 0)
        if (owner := self._owners.get(start)) is not None and address.value < start + owner.nbytes():
            size = _PAGE if self.is_expandable else owner.nbytes()
            page = (address.value - start) // size
            values = {7: owner.id, 18: size, 19: start + page * size, 20: owner.id << 16 | page}
        for index in range(count):
            ctypes.c_uint64.from_address(places[index]).value = values[attributes[index]]
        return 0

    def _init(self):
        if not self.uuids:
            raise RuntimeError("No CUDA GPUs are available")

    def _synchronize(self, device=None):
        self._drain()
        while self.side_stream:
            self.side_stream.pop(0)()
        self._drain()

    def _export(self, storage):
        file, size = self._owners[storage.address].share_memory_()._share_fd_cpu_()
        kind = "e" if self.is_expandable else "c"
        handle = f"\2{kind} {self.uuids[storage.gpu]} {os.getpid()} {file} {os.fstat(file).st_ino}".encode()
        self._counted[id(storage)] = storage
        return storage.gpu, handle, size, 0, b"counter", id(storage), b"", False

    def _release(self, counter, offset):
        del self._counted[offset]

    def _open(self, gpu, handle, size, offset, counter, counter_offset, event, needs_event):
        kind, uuid, pid, file, inode = handle[1:].decode().split()
        path = f"/proc/{pid}/fd/{file}"
        self.contexts.add(gpu)
        if int(pid) == os.getpid():
            raise RuntimeError("CUDA error: invalid device context\nFor debugging consider...")
        if uuid != self.uuids[gpu] and not self.has_peer_access:
            raise RuntimeError("CUDA error: peer access is not supported between these two devices\nFor...")
        if kind == "e" and not self.has_pidfd_getfd:
            raise RuntimeError("pidfd_getfd: Operation not permitted")
        if not os.path.exists(path) or os.stat(path).st_ino != int(inode):
            raise RuntimeError("CUDA error: invalid resource handle")
        storage = torch.UntypedStorage.from_file(path, True, size)
        storage.gpu, storage.address = gpu, next(self._new_addresses)
        return storage
