"""Makes torch process groups that are no part of the default one, for which torch has no public way."""

import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any


def serve_store(address: str, port: int, seconds: float) -> Any:
    """Left to itself, a store would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return open_store(address, port, seconds, is_master=True, master_listen_fd=listener.detach())


def open_store(address: str, port: int, seconds: float, **options: Any) -> Any:
    timeout = timedelta(seconds=seconds)
    return _dist().TCPStore(address, port, timeout=timeout, wait_for_workers=False, **options)


def gloo_backend(store: Any, rank: int, size: int, address: str, seconds: float) -> Any:
    gloo = _dist().ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timedelta(seconds=seconds)
    return gloo(store, rank, size, options)


def nccl_backend(store: Any, rank: int, size: int, key: str, seconds: float) -> Any:
    nccl = _dist().ProcessGroupNCCL
    options = nccl.Options()
    options.group_name, options._timeout = key, timedelta(seconds=seconds)
    return nccl(store, rank, size, options)


def group_around(backend: Any, name: str, store: Any, devices: Iterable[str]) -> Any:
    import torch

    group = _dist().ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind := getattr(group.BackendType, name.upper()))
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
    return group


def _dist() -> Any:
    import torch.distributed

    return torch.distributed
