"""Weights in which a misplaced, stale or unwritten element shows. Nothing here loads torch."""

import zlib

import numpy as np

POISON = 255  # no version has it, and even bfloat16 holds all up to it exactly
VERSIONS = 251
PERIOD = 65521  # a prime, so no piece of a push is a multiple of it


def values(shape, version, dtype="float64", name="w"):
    """They differ with the position and the name, and each with the version, which is the first of them."""
    position = np.arange(min(np.prod(shape, dtype=int), PERIOD))
    period = (position * (position + zlib.crc32(name.encode())) % PERIOD + version) % VERSIONS
    return np.resize(period.astype(dtype), shape)


def poison(shape, dtype="float64"):
    return np.full(shape, POISON, dtype)


def model(version, names="w", shape=6, dtype="float64"):
    """Arrays by name, of a version or of POISON."""
    if version == POISON:
        return {name: poison(shape, dtype) for name in names}
    return {name: values(shape, version, dtype, name) for name in names}


def fill(tensors, version):
    for name, array in tensors.items():
        array[...] = values(array.shape, version, array.dtype, name)


def version_of(tensors):
    """The one version that every element has, or POISON if none was written, or else "torn"."""
    found = {_version_of(array.reshape(-1), name) for name, array in tensors.items()}
    return found.pop() if len(found) == 1 else "torn"


def _version_of(flat, name):
    version, size = int(flat[0]), min(flat.size, PERIOD)
    period = poison(size, flat.dtype) if version == POISON else values(size, version, flat.dtype, name)
    pieces = (flat[start : start + size] for start in range(0, flat.size, size))
    return version if all(np.array_equal(piece, period[: piece.size]) for piece in pieces) else "torn"
