"""Tells a GPU allocation from a later one at the same address. Torch cannot, so this asks CUDA's driver."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

# Of cuda.h's CU_POINTER_ATTRIBUTE_: BUFFER_ID, MEMORY_BLOCK_ID, MAPPING_BASE_ADDR and MAPPING_SIZE.
_ATTRIBUTES = (ctypes.c_int * 4)(7, 20, 19, 18)


class Allocation(NamedTuple):
    ids: tuple[int, int]  # which this process never uses again
    address: int  # somewhere in it


def under(address: int, size: int) -> tuple[Allocation, ...]:
    """Several if the memory is mapped in pages, as expandable segments are. Empty if CUDA does not say."""
    found, query, end = [], _Query(), address + size
    while address < end:
        ids, after = query.at(address)
        if not any(ids) or after <= address:
            return ()
        found.append(Allocation(ids, address))
        address = after
    return tuple(found)


def are_alive(allocations: Iterable[Allocation]) -> bool:
    query = _Query()
    return all(query.at(address)[0] == ids for ids, address in allocations)


class _Query:
    def __init__(self) -> None:
        self._values = (ctypes.c_uint64 * 4)()
        first = ctypes.addressof(self._values)
        self._places = (ctypes.c_void_p * 4)(*range(first, first + 32, 8))

    def at(self, address: int) -> tuple[tuple[int, int], int]:
        """The ids, and where the mapping ends. Zeros if nothing is there."""
        driver = _driver()
        self._values[:] = [0, 0, 0, 0]
        if not driver or driver.cuPointerGetAttributes(
            4, _ATTRIBUTES, self._places, ctypes.c_uint64(address)
        ):
            return (0, 0), 0
        buffer, block, start, size = self._values[:]
        return (buffer, block), start + size


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.PyDLL("libcuda.so.1")  # its calls are too brief to give up the GIL for
    except OSError:  # torch's "cuda" may be ROCm
        return None
