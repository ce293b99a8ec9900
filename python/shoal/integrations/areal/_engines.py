"""The actor in each of a role's workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import shlex
import socket
import subprocess
import time
from typing import Any

from areal.api import LocalInfServerInfo, TrainEngine
from areal.infra.platforms import current_platform
from areal.infra.rpc import rtensor
from areal.utils import name_resolve, network, perf_tracer, seeding
from areal.utils.data import broadcast_tensor_container, tensor_container_to
from areal.utils.dynamic_import import import_from_string

import shoal

from .._network import address_toward
from ._inference_servers import end_with_servers_of

ENGINE_SERVER = "areal.infra.rpc.rpc_server"  # the command that `Engines` stands in for
NODE = "shoal"  # an RTensor's address, where AReaL's own have a host and port


class Engines:
    """A worker's engines, or else the server that its scheduling spec names."""

    def __init__(self, config: Any, command: str | None, port_count: int) -> None:
        self._engines: dict[str, Any] = {}
        self._server: subprocess.Popen[bytes] | None = None
        self._ip, self._ports = address_toward(os.environ["MASTER_ADDR"]), ["0", os.environ["MASTER_PORT"]]
        if port_count > len(self._ports):
            taken = set(map(int, self._ports))
            self._ports += map(str, network.find_free_ports(port_count - len(taken), exclude_ports=taken))
        rtensor.set_backend(rtensor.HttpRTensorBackend())  # not Ray's, even if an engine starts Ray
        if command and ENGINE_SERVER not in command:
            self._serve(command, config)
        if config:
            name_resolve.reconfigure(config.cluster.name_resolve)
            seeding.set_random_seed(config.seed, key=f"{shoal.context().mesh}{shoal.context().rank}")

    def place(self) -> tuple[str, list[str]]:
        """Controllers take the first port for a server's, and the second for the process group's."""
        return self._ip, self._ports

    def set_env(self, variables: dict[str, str]) -> None:
        os.environ.update({name: str(value) for name, value in variables.items()})

    def create(self, name: str, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in self._engines:
            raise ValueError(f"this worker has an engine named {name!r} already")
        self._engines[name] = import_from_string(path)(*args, **kwargs)
        end_with_servers_of(self._engines[name])

    def call(self, name: str, method: str, broadcast: bool | None, arguments: Any) -> Any:
        if name not in self._engines:
            raise LookupError(f"this worker has no engine named {name!r}, only {list(self._engines)}")
        engine, arguments = self._engines[name], rtensor.RTensor.localize(arguments)
        if _trains(engine) if broadcast is None else broadcast:  # only a group's head is given arguments
            arguments = broadcast_tensor_container(
                tensor_container_to(arguments, current_platform.current_device()),
                src_rank=engine.current_data_parallel_head(),
                group=engine.context_and_model_parallel_group,
            )
        args, kwargs = arguments
        if method == "clear_batches" and not args and not kwargs:
            return None  # the controller calls every rank, but gives only heads the required argument
        result = getattr(engine, method)(*args, **kwargs)
        if isinstance(result, concurrent.futures.Future):
            result = result.result()
        if isinstance(result, LocalInfServerInfo):
            return dataclasses.replace(result, process=None)  # which does not pickle
        if _trains(engine) and not engine.is_data_parallel_head():
            return None  # the controller would drop it, and so never free its tensors
        return rtensor.RTensor.remotize(result, NODE)

    def hand_over(self, shard: str) -> Any:
        tensor = rtensor.fetch(shard)
        rtensor.remove(shard)
        return tensor

    def __shoal_shutdown__(self) -> None:
        perf_tracer.save(force=True)
        if self._server:
            self._server.terminate()
            self._server.wait()

    def _serve(self, command: str, config: Any) -> None:
        here, port = shoal.context(), network.find_free_ports(1)[0]
        flags = {"host": self._ip, "port": port, "role": here.mesh, "worker-index": here.rank}
        flags["experiment-name"] = config.experiment_name if config else "shoal"
        flags["trial-name"] = config.trial_name if config else os.environ["SHOAL_RUN"]
        if config:
            service = config.cluster.name_resolve
            flags |= {"name-resolve-type": service.type, "nfs-record-root": service.nfs_record_root}
            flags |= {"etcd3-addr": service.etcd3_addr, "fileroot": config.cluster.fileroot}
        words = [*shlex.split(command), *(f"--{flag}={value}" for flag, value in flags.items())]
        # The servers would take SLURM's number for Shoal's own task as their index.
        env = {name: value for name, value in os.environ.items() if name != "SLURM_PROCID"}
        self._server = subprocess.Popen(words, env=env)
        while self._server.poll() is None:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection((self._ip, port)):
                self._ports[0] = str(port)
                return
            time.sleep(0.1)
        raise shoal.Error(f"`{command}` ended with code {self._server.returncode} before it took its port")


def _trains(engine: Any) -> bool:
    return isinstance(engine, TrainEngine) and bool(engine.initialized)
