"""Which GPUs a host has, and the masks that show a worker some of them. Nothing here starts CUDA."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._errors import PlacementError
from shoal._util.variable_names import CUDA, HIP, MASKS, ROCR


class Gpus(NamedTuple):
    names: tuple[str, ...]
    masks: tuple[str, ...]  # the variables that take those names
    source: str = ""  # as in " in CUDA_VISIBLE_DEVICES"

    def showing(self, names: Sequence[str]) -> dict[str, str | None]:
        """Every other mask is unset, since it would filter a second time."""
        return dict.fromkeys(MASKS) | dict.fromkeys(self.masks, ",".join(names))


def gpus_of(variables: Mapping[str, str], root: str = "") -> Gpus:
    """`root` stands for "/"."""
    given = {mask: _entries(variables[mask]) for mask in (CUDA, HIP, ROCR) if mask in variables}
    if os.path.exists(f"{root}/proc/driver/nvidia"):
        given = {CUDA: given[CUDA]} if CUDA in given else {}
    if not given:
        positions = tuple(map(str, range(len(amd_gpus(root)))))
        return Gpus(positions, (ROCR,)) if positions else Gpus(_nvidia_gpus(), (CUDA,))

    # On AMD, ROCR filters first, and either of the others then counts within what is left.
    inner = tuple(mask for mask in (CUDA, HIP) if mask in given)
    if not inner:
        return Gpus(given[ROCR], (ROCR,), f" in {ROCR}")
    chosen = given[inner[0]]
    settings = ", ".join(f"{mask}={variables[mask]!r}" for mask in given)
    if chosen != given[inner[-1]]:
        raise PlacementError(f"the GPU masks disagree: {settings}. Keep one of them.")
    if given.get(ROCR, chosen) == chosen:  # SLURM gives them all the same value
        return Gpus(chosen, inner, f" in {inner[0]}")
    if not all(entry.isdecimal() and int(entry) < len(given[ROCR]) for entry in chosen):
        raise PlacementError(
            f"the GPU masks disagree: {settings}. {inner[0]} counts within {ROCR}; keep one of them."
        )
    return Gpus(tuple(given[ROCR][int(entry)] for entry in chosen), (ROCR,), f" in {ROCR} and {inner[0]}")


def hardware_of(name: str, root: str = "") -> str | None:
    """The vendor's name for a mask's entry. A number counts the GPUs that this process may use."""
    devices = _devices(root)
    if name.isdecimal():
        return devices[int(name)] if int(name) < len(devices) else None
    return next((device for device in devices if device.startswith(name)), None)  # a UUID may be cut short


@functools.cache
def _devices(root: str) -> tuple[str, ...]:
    return _nvidia_gpus() or amd_gpus(root)


def _entries(mask: str) -> tuple[str, ...]:
    entries = [entry.strip() for entry in mask.split(",")]
    # A mask is read up to its first invalid entry, so these hide every GPU. The last is an older SLURM's.
    ends = (at for at, entry in enumerate(entries) if entry[:1] in ("", "-") or entry == "NoDevFiles")
    return tuple(dict.fromkeys(entries[: next(ends, None)]))


def _nvidia_gpus() -> tuple[str, ...]:
    from . import nvml  # ctypes is slow to import, and many runs want no GPU

    return tuple(device.uuid for device in nvml.devices())


def amd_gpus(root: str) -> tuple[str, ...]:
    """ROCm numbers the kernel's compute nodes that are GPUs and that this process may open."""
    nodes = f"{root}/sys/class/kfd/kfd/topology/nodes"
    found = []
    for node in sorted(os.listdir(nodes), key=int) if os.path.isdir(nodes) else ():
        try:
            with open(f"{nodes}/{node}/properties") as file:
                properties = dict(line.split() for line in file)
        except OSError:
            continue
        device = f"{root}/dev/dri/renderD{properties.get('drm_render_minor')}"
        if int(properties.get("simd_count", 0)) > 0 and os.access(device, os.R_OK | os.W_OK):
            found.append(device)
    return tuple(found)
