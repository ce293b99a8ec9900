"""NumPy arrays and torch tensors behind one description. Neither library is imported until one is needed."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from shoal import _core

_EXTENSION_TYPE = 2  # of NumPy's dtype.isbuiltin
_NUMERIC = ("numpy.core.numeric", "numpy._core.numeric")
_FREED = "a tensor's storage has been freed, so it has no elements to read"

CURRENT_GPU = "cuda"
"""Where a GPU tensor arrives. Its sender's index would mean nothing: each process counts GPUs its own way."""


class Spec(NamedTuple):
    """All there is to say about an array but its elements."""

    dtype: Any  # a name, but for NumPy's structured and extension types
    shape: tuple[int, ...]
    device: str | None = None  # None for NumPy
    requires_grad: bool = False

    def with_rows(self, rows: int) -> Spec:
        return self._replace(shape=(rows, *self.shape[1:]))


def is_ndarray(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dense(value: Any) -> bool:
    """Whether the array is no more than its Spec and its elements."""
    if is_ndarray(value):
        numpy = sys.modules["numpy"]
        return type(value) in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject
    return is_strided(value) and type(value) in (
        sys.modules["torch"].Tensor,
        sys.modules["torch"].nn.Parameter,
    )


def is_strided(value: Any) -> bool:
    """Whether this is a tensor, of any class, whose elements lie in its own storage."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    wraps_others = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    special = wraps_others or value.is_nested or value.is_quantized or value.is_meta
    return not special and value.layout is torch.strided


def bare(tensor: Any) -> Any:
    """The same memory, with no subclass, attributes or history."""
    return tensor.as_subclass(sys.modules["torch"].Tensor).detach()


def as_leaf(value: Any) -> Any:
    """A gradient must reach the tensor that the user holds, not the one that Shoal cut it from."""
    return value.detach().requires_grad_() if is_tensor(value) and value.requires_grad else value


def is_jagged(value: Any) -> bool:
    return is_tensor(value) and value.layout is sys.modules["torch"].jagged


def is_strided_nested(value: Any) -> bool:
    """Torch's older kind of nested tensor, which is handled as a list of its rows."""
    return is_tensor(value) and value.is_nested and not is_jagged(value)


def dtype_name(dtype: Any) -> str:
    """The same for NumPy's and torch's."""
    return str(dtype).removeprefix("torch.")


def spec_of(array: Any) -> Spec:
    if is_ndarray(array):
        dtype = array.dtype
        nameless = dtype.kind == "V" or dtype.metadata or dtype.isbuiltin == _EXTENSION_TYPE
        return Spec(dtype if nameless else dtype.str, array.shape)
    device = CURRENT_GPU if array.is_cuda else str(array.device)
    return Spec(dtype_name(array.dtype), tuple(array.shape), device, array.requires_grad)


def synchronize(arrays: Iterable[Any]) -> None:
    """Waits for every stream of their GPUs, whichever of them the user's code has used."""
    for device in {array.device for array in arrays if is_tensor(array) and array.is_cuda}:
        sys.modules["torch"].cuda.synchronize(device)


def make_readable(tensors: list[Any]) -> None:
    """For a device to read them. A kernel that reads freed storage would break CUDA for the whole process."""
    if any(map(is_freed, tensors)):
        raise ValueError(_FREED)
    synchronize(tensors)


def in_host_memory(array: Any) -> Any:
    """The array itself, unless its elements are on a device or have an operation pending."""
    if is_ndarray(array):
        return array
    if not array.is_cpu:
        make_readable([array])
    return array.cpu().resolve_conj().resolve_neg()


def has_pending_operation(tensor: Any) -> bool:
    """Its memory then holds other values than it does."""
    return bool(tensor.is_conj() or tensor.is_neg())


def is_freed(tensor: Any) -> bool:
    """Trainers offload a parameter by resizing its storage to nothing, which leaves its shape."""
    return bool(tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0)


def locate(array: Any) -> _core.Array:
    """The caller keeps the array alive while the core uses this, and the core reads only host memory."""
    if is_ndarray(array):
        return array.ctypes.data, array.itemsize, array.shape, array.strides
    if is_freed(array):
        raise ValueError(_FREED)
    size = array.element_size()
    return array.data_ptr(), size, tuple(array.shape), [stride * size for stride in array.stride()]


def empty_on_host(spec: Spec) -> Any:
    if spec.device is None:
        import numpy

        return numpy.empty(spec.shape, spec.dtype)
    import torch

    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")


def placed(spec: Spec, array: Any) -> Any:
    """Gives an array in host memory the rest of its Spec."""
    return array if spec.device is None else array.to(spec.device).requires_grad_(spec.requires_grad)


def from_buffer(fields: tuple[Any, ...], buffer: Any) -> Any:
    spec = Spec(*fields)
    if 0 in spec.shape:
        return placed(spec, empty_on_host(spec))
    if spec.device is None:
        import numpy

        return numpy.ndarray(spec.shape, spec.dtype, buffer)
    import torch

    return placed(spec, torch.frombuffer(buffer, dtype=getattr(torch, spec.dtype)).view(spec.shape).detach())


def is_numpys_rebuilder(value: object) -> bool:
    """NumPy's own pickles name this function, by a module that NumPy 1 and 2 call differently."""
    return type(value) is FunctionType and value.__name__ == "_frombuffer" and value.__module__ in _NUMERIC


def rebuilt(buffer: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None) -> Any:
    """Stands in for that function, under any NumPy."""
    import numpy

    flat = numpy.frombuffer(buffer, dtype)
    if order == "K" and axis_order is not None:
        return flat.reshape(shape).transpose(axis_order)
    return flat.reshape(shape, order=order)


def joined_rows(pieces: list[Any], runs: _core.Runs) -> Any:
    """With torch, for tensors that are to stay on their device."""
    make_readable(pieces)
    parts = [pieces[piece][start : start + count].to(pieces[0].device) for piece, start, count in runs]
    joined = parts[0] if len(parts) == 1 else sys.modules["torch"].cat(parts or [pieces[0][:0]])
    synchronize([joined])
    return as_leaf(joined)


def nested_from(rows: list[Any], dtype: Any) -> Any:
    import torch

    return torch.nested.nested_tensor(rows, dtype=dtype)


def mode_of(tensor: Any) -> Any:
    """A jagged tensor that was made in inference mode can be taken apart, or put together, only in it."""
    return sys.modules["torch"].inference_mode(tensor.is_inference())


def jagged_parts(tensor: Any) -> tuple[Any, Any, int]:
    """The values with no holes between rows, the rows' offsets in them, and the jagged axis."""
    axis = next(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
    torch = sys.modules["torch"]
    with mode_of(tensor):
        if tensor.lengths() is None:
            return tensor.values(), tensor.offsets(), axis
        offsets = torch.nn.functional.pad(tensor.lengths().cumsum(0), (1, 0))
        return torch.cat(tensor.unbind(), axis - 1), offsets, axis


def jagged_from(values: Any, offsets: Any, axis: int) -> Any:
    import torch

    # Without these bounds, attention and padding take the sum of all lengths for the longest.
    lengths = offsets.diff().tolist() or [0]
    with mode_of(values):
        return as_leaf(
            torch.nested.nested_tensor_from_jagged(
                values, offsets, jagged_dim=axis, min_seqlen=min(lengths), max_seqlen=max(lengths)
            )
        )
