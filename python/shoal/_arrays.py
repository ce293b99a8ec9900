"""NumPy arrays and torch tensors behind one description. Neither library is imported until one is needed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from . import _core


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
    if is_tensor(value):
        torch = sys.modules["torch"]
        special = value.is_nested or value.is_quantized or value.is_meta
        return (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout is torch.strided
            and not special
        )
    return False


def is_jagged(value: Any) -> bool:
    return is_tensor(value) and value.layout is sys.modules["torch"].jagged


def spec_of(array: Any) -> Spec:
    if is_ndarray(array):
        dtype = array.dtype
        return Spec(dtype if dtype.kind == "V" or dtype.metadata else dtype.str, array.shape)
    return Spec(
        str(array.dtype).removeprefix("torch."), tuple(array.shape), str(array.device), array.requires_grad
    )


def in_host_memory(array: Any) -> Any:
    """The array itself, unless its elements are on a device or have an operation pending."""
    return array if is_ndarray(array) else array.cpu().resolve_conj().resolve_neg()


def locate(array: Any) -> _core.Array:
    """For an array in host memory, which the caller keeps alive while the core uses this."""
    if is_ndarray(array):
        return array.ctypes.data, array.itemsize, array.shape, array.strides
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


def jagged_parts(tensor: Any) -> tuple[Any, Any, int]:
    """The values with no holes between rows, the rows' offsets in them, and the jagged axis."""
    axis = next(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
    if tensor.lengths() is None:
        return tensor.values(), tensor.offsets(), axis
    import torch

    return (
        torch.cat(tensor.unbind(), axis - 1),
        torch.nn.functional.pad(tensor.lengths().cumsum(0), (1, 0)),
        axis,
    )


def jagged_from(values: Any, offsets: Any, axis: int) -> Any:
    import torch

    # Without these bounds, attention and padding take the sum of all lengths for the longest.
    lengths = offsets.diff().tolist() or [0]
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=axis, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )
