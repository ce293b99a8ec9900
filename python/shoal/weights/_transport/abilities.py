"""What an end has for the transports that are not the core's own."""

import glob
import importlib.util
import os
import socket
import sys

from .._plan.description import Abilities


def abilities_of(gpu: int | None, forced: str | None) -> Abilities:
    """`gpu` is where the end's tensors are, if all are on GPUs. It imports nothing that is not in use."""
    has = set(_installed())
    if gpu is None and forced == "nccl" and "gloo" in has:  # its messages may still go by way of a GPU
        import torch

        gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
    if gpu is None:
        return Abilities(tuple(sorted(has)))
    module, version = sys.modules["torch"], ""
    if module.distributed.is_available() and module.distributed.is_nccl_available():
        has.add("nccl")
        version = ".".join(map(str, importlib.import_module("torch.cuda.nccl").version()[:3]))
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    gpu_id = f"{host} {module.cuda.get_device_properties(gpu).uuid}"
    return Abilities(tuple(sorted(has)), gpu, gpu_id, nccl_version=version)


def _installed() -> tuple[str, ...]:
    if not _is_installed("torch"):
        return ()
    found = {"gloo": True, "nixl": _is_installed("nixl"), "rdma": glob.glob("/dev/infiniband/uverbs*")}
    return tuple(name for name, is_there in found.items() if is_there)


def _is_installed(package: str) -> bool:
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))
