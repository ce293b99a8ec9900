"""The tensor-parallel ranks of one engine."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

_IDLE = timedelta(days=365)  # that a rank may wait for the next plan


class Ranks:
    """They are all of torch's world, also in a mesh of many engines, so that one's death ends no other."""

    def __init__(self, size: int, backend: str) -> None:
        rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        engine, self.own = divmod(rank, size)
        family, near = _own_address(address, port)
        if ipaddress.ip_address(near).is_loopback:  # or the backends would listen on an outward address
            for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                os.environ.setdefault(variable, "lo")

        # The first engine's store is the mesh's, where the others' first ranks say where theirs are.
        listener = socket.create_server((address, port), family=family) if rank == 0 else None
        store = _store(address, port, workers, listener)
        if engine:
            listener = socket.create_server((near, 0), family=family) if self.own == 0 else None
            if listener:
                store.set(f"engine {engine}", f"{near} {listener.getsockname()[1]}")
            address, its_port = store.get(f"engine {engine}").decode().split()
            store = _store(address, int(its_port), size, listener)

        os.environ.update(RANK=str(self.own), WORLD_SIZE=str(size))  # which vLLM reads
        dist.init_process_group(backend, store=store, rank=self.own, world_size=size)
        self._group = dist.new_group(backend="gloo", timeout=_IDLE)

    def broadcast(self, value: Any) -> Any:
        """The first rank's."""
        values = [value]
        dist.broadcast_object_list(values, 0, self._group)
        return values[0]

    def wait_for_all(self) -> None:
        dist.barrier(self._group)


def _own_address(address: str, port: int) -> tuple[socket.AddressFamily, str]:
    """By which this host reaches that one. Nothing is sent."""
    family, *_, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(endpoint)
        return family, probe.getsockname()[0]


def _store(address: str, port: int, size: int, listener: socket.socket | None) -> TCPStore:
    """Without a socket of ours, torch's store would listen on every interface."""
    descriptor = listener.detach() if listener else None
    return TCPStore(address, port, size, bool(listener), dist.default_pg_timeout, master_listen_fd=descriptor)
