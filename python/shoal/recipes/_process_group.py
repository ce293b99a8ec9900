"""Forms torch's default process group over a mesh, without opening it to the network."""

import ipaddress
import os
import socket

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

import shoal


def init_process_group(backend: str) -> None:
    """For every rank to call. Left to itself, torch's store listens on every interface, with no secret."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    rank, size = shoal.context().rank, shoal.context().size
    family, *_, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    if ipaddress.ip_address(endpoint[0]).is_loopback:
        # All ranks are on this machine, but the backends would listen on its outward address.
        for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(variable, "lo")
    listener = None
    if rank == 0:
        listener = socket.create_server(endpoint, family=family, backlog=socket.SOMAXCONN).detach()
    store = TCPStore(address, port, size, rank == 0, dist.default_pg_timeout, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
