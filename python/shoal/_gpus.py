"""Which GPUs this host has, and which workers hold them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ._errors import PlacementError

MASK = "CUDA_VISIBLE_DEVICES"


def host_gpus() -> list[str]:
    """An inherited mask's entries, as given; or else the UUIDs that NVML reports, with no CUDA started."""
    if (mask := os.environ.get(MASK)) is None:
        return _reported_gpus()
    entries = [entry.strip() for entry in mask.split(",")]
    # CUDA reads a mask up to its first invalid entry, so "" and "-1" hide every GPU.
    invalid = (index for index, entry in enumerate(entries) if not entry or entry.startswith("-"))
    return list(dict.fromkeys(entries[: next(invalid, None)]))


def _reported_gpus() -> list[str]:
    import ctypes  # slow, and most runs have a mask or want no GPU

    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if library.nvmlInit_v2() != 0:
        return []
    count, device, uuid = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    library.nvmlDeviceGetCount_v2(ctypes.byref(count))
    found = []
    for index in range(count.value):
        # It fails for a GPU that this process's cgroup may not use.
        is_usable = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == 0
        if is_usable and library.nvmlDeviceGetUUID(device, uuid, len(uuid)) == 0:
            found.append(uuid.value.decode())
    library.nvmlShutdown()
    return found


@dataclass(frozen=True)
class Holder:
    mesh: str
    workers: Sequence[int]
    has_let_go: Callable[[], bool]  # its workers may still be exiting


class GpuLedger:
    def __init__(self) -> None:
        self._holders: dict[str, Holder] = {}

    def choose(self, mesh: str, workers: int, each: int) -> list[tuple[str, ...]]:
        """GPUs by rank. Raises unless enough are free, or about to be."""
        gpus = host_gpus()
        free = [gpu for gpu in gpus if gpu not in self._holders or self._holders[gpu].has_let_go()]
        if len(free) < workers * each:
            held = self._describe([gpu for gpu in gpus if gpu not in free])
            source = f" in {MASK}" if MASK in os.environ else ""
            raise PlacementError(
                f"mesh '{mesh}' needs {workers} x {each} GPUs, but this host has {len(gpus)}{source}"
                + (f", of which {len(free)} free: {held}" if held else "")
            )
        return [tuple(free[rank * each : (rank + 1) * each]) for rank in range(workers)]

    def wait_for(self, gpus: Sequence[str], heir: Holder | None = None) -> tuple[list[int], str]:
        """The workers that must be gone before these GPUs are used, and that in words."""
        held = [gpu for gpu in gpus if self._holders.get(gpu, heir) is not heir]
        if kept := [gpu for gpu in held if not self._holders[gpu].has_let_go()]:
            raise PlacementError(f"another mesh has taken this one's GPUs: {self._describe(kept)}")
        workers = {worker for gpu in held for worker in self._holders[gpu].workers}
        return sorted(workers), f"for {self._describe(held)}, which is stopping" if held else ""

    def record(self, gpus: Sequence[str], holder: Holder) -> None:
        self._holders.update(dict.fromkeys(gpus, holder))

    def _describe(self, gpus: Sequence[str]) -> str:
        by_mesh: dict[str, list[str]] = {}
        for gpu in gpus:
            by_mesh.setdefault(self._holders[gpu].mesh, []).append(gpu)
        return " and ".join(f"GPU {','.join(some)}, held by '{mesh}'" for mesh, some in by_mesh.items())
