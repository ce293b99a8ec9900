"""As weight_values.py, for torch: any dtype, with values that a cast has to round."""

import zlib

import torch


def values(shape, dtype=torch.float32, *version):
    """On the CPU. They differ with the position, and with anything in `version`."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(version).encode()))
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None).to(dtype)
    return torch.randint(2 if dtype is torch.bool else 127, shape, generator=generator).to(dtype)


def poison(shape, dtype=torch.float32):
    """On the CPU. Every bit is set, which no element of `values` has."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.full([size], 255, dtype=torch.uint8).view(dtype).view(shape)


def check(tensor, expected, device="cuda", name="the tensor"):
    """Bit for bit, as the current stream sees it."""
    found = tensor.device.type, tensor.dtype, tensor.shape
    assert found == (device, expected.dtype, expected.shape), f"{name} is {found}"
    own, wanted = _bytes_of(tensor.detach().cpu()), _bytes_of(expected)
    if own.numpy().tobytes() != wanted.numpy().tobytes():
        wrong = (own != wanted).nonzero()
        raise AssertionError(f"{name} has {len(wrong)} wrong bytes of {tensor.nbytes}, from {int(wrong[0])}")


def _bytes_of(tensor):
    return tensor.resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
