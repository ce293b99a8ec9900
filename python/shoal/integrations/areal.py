"""An AReaL scheduler whose roles are meshes. Importing this module imports AReaL."""

# ruff: noqa: E402

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import shoal

from ._versions import require

require("areal", "1.0.4", "1.0.5")  # before the imports, which another version may not have

from areal.api import Job, Scheduler, TrainEngine, Worker
from areal.infra.platforms import current_platform
from areal.infra.rpc import rtensor
from areal.infra.scheduler import exceptions
from areal.infra.utils.launcher import BASE_ENVIRONS
from areal.utils import name_resolve, names, network, perf_tracer, seeding
from areal.utils.data import broadcast_tensor_container, tensor_container_to
from areal.utils.dynamic_import import import_from_string
from areal.utils.offload import get_tms_env_vars

__all__ = ["ShoalScheduler"]

_ENGINE_SERVER = "areal.infra.rpc.rpc_server"  # the command that `_Engines` stands in for
_NODE = "shoal"  # an RTensor's address, where AReaL's own have a host and port


@dataclass(frozen=True)
class _Role:
    mesh: shoal.Mesh[_Engines]
    ids: list[str]
    variables: list[dict[str, str]]
    is_guest: bool = False


class ShoalScheduler(Scheduler):  # type: ignore[misc]
    """Give it to an engine's `as_controller`, or return it from a trainer's `_init_scheduler`.

    Args:
        cluster: The run in which to spawn the roles.
        exp_config: The experiment's seed, name service, offloading and GPUs per node.
        n_gpus_per_node: What to tell AReaL where there is no `exp_config`.
        options: More options for each `spawn`, such as `threads` or `preload`.
    """

    def __init__(
        self, cluster: shoal.Cluster, exp_config: Any = None, *, n_gpus_per_node: int = 8, **options: Any
    ) -> None:
        if not isinstance(cluster, shoal.Cluster):
            raise TypeError(f"ShoalScheduler takes what shoal.start() returns, not {type(cluster).__name__}")
        if taken := sorted(options.keys() & {"name", "gpus", "env", "beside", "inside"}):
            raise TypeError(f"{taken[0]}= comes from each role's scheduling_spec or scheduling_strategy")
        self.exp_config = exp_config
        self._cluster, self._options = cluster, options
        self._n_gpus_per_node: int = exp_config.cluster.n_gpus_per_node if exp_config else n_gpus_per_node
        self._roles: dict[str, _Role] = {}
        if exp_config:  # an earlier attempt's addresses must not be found
            name_resolve.reconfigure(exp_config.cluster.name_resolve)
            name_resolve.clear_subtree(names.trial_root(exp_config.experiment_name, exp_config.trial_name))
        rtensor.set_backend(_results)

    @property
    def n_gpus_per_node(self) -> int:
        return self._n_gpus_per_node

    def create_workers(self, job: Job, *args: Any, **kwargs: Any) -> list[str]:
        count, strategy = job.replicas, job.scheduling_strategy
        if count < 1 or len(job.tasks) not in (1, count):
            problem = f"it has {count} replicas and {len(job.tasks)} scheduling specs"
            raise exceptions.WorkerCreationError(job.role, problem, "Give one spec, or one for each replica.")
        if strategy.type == "separation":
            specs = list(job.tasks) * (count // len(job.tasks))
            if len(gpus := {spec.gpu for spec in specs}) > 1:
                problem = f"its replicas ask for different numbers of GPUs, {sorted(gpus)}"
                raise exceptions.WorkerCreationError(job.role, problem, "Give them all the same.")
            commands = [spec.cmd for spec in specs]
            return self._spawn(job.role, [spec.env_vars for spec in specs], commands, gpus=gpus.pop())
        if strategy.type != "colocation":
            raise ValueError(f"a scheduling strategy is 'separation' or 'colocation', not {strategy.type!r}")
        target = self._role(strategy.target)
        if len(target.ids) != count:
            problem = f"it has {count} replicas, but '{strategy.target}', beside it, has {len(target.ids)}"
            raise exceptions.WorkerCreationError(job.role, problem)
        if strategy.fork:
            return self.fork_workers(job.role, strategy.target)
        self._refuse_twice(job.role)
        self._roles[job.role] = _Role(target.mesh, target.ids, target.variables, is_guest=True)
        return list(target.ids)

    def fork_workers(self, role: str, target_role: str, command: str | None = None) -> list[str]:
        if command not in (None, _ENGINE_SERVER):
            advice = "Agent workflows, which need the proxy, run only on AReaL's local and SLURM schedulers."
            raise exceptions.WorkerCreationError(role, f"Shoal's scheduler cannot fork {command}", advice)
        target = self._role(target_role)
        return self._spawn(role, target.variables, [None] * len(target.ids), beside=target.mesh)

    def get_workers(self, role: str, timeout: float | None = None) -> list[Worker]:
        found = self._role(role)
        try:
            places = found.mesh.all(_Engines.place)().result(timeout)
        except shoal.WaitTimeout as error:
            raise exceptions.WorkerTimeoutError(role, timeout) from error
        except shoal.WorkerDied as error:
            raise _death(found.ids[error.rank] if error.rank >= 0 else role, error) from error
        except Exception as error:
            raise exceptions.WorkerCreationError(role, _reason(error)) from error
        return [Worker(name, ip, ports) for name, (ip, ports) in zip(found.ids, places, strict=True)]

    def delete_workers(self, role: str | None = None, reverse_order: bool = False) -> None:
        """A mesh's workers stop together, so there is no order to reverse."""
        for name in list(self._roles) if role is None else [role]:
            gone = self._roles.pop(name, None)  # controllers delete what went with its host role, too
            if gone and not gone.is_guest:
                self._roles = {key: kept for key, kept in self._roles.items() if kept.mesh is not gone.mesh}
                gone.mesh.stop()

    async def set_worker_env(self, worker_id: str, env: dict[str, str]) -> None:
        worker = self._worker(worker_id)
        with _as_areals(worker_id, lambda why: exceptions.WorkerConfigurationError(worker_id, why)):
            await worker.one(_Engines.set_env)(env)

    async def create_engine(
        self, worker_id: str, engine: str, engine_name: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        worker = self._worker(worker_id)
        with _as_areals(worker_id, lambda why: exceptions.EngineCreationError(worker_id, why)):
            await worker.one(_Engines.create)(engine_name or worker_id, engine, args, kwargs)

    def call_engine(
        self, worker_id: str, method: str, engine_name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        worker, timeout = self._worker(worker_id), _timeout_from(kwargs)
        with _as_areals(worker_id, lambda why: exceptions.EngineCallError(worker_id, method, why)):
            call = _start(worker, engine_name or worker_id, method, args, kwargs)
            return _results.keep(worker, call.result(timeout))

    async def async_call_engine(
        self, worker_id: str, method: str, engine_name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        worker, timeout = self._worker(worker_id), _timeout_from(kwargs)
        with _as_areals(worker_id, lambda why: exceptions.EngineCallError(worker_id, method, why)):
            call = _start(worker, engine_name or worker_id, method, args, kwargs)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(call, timeout)
            if not call.done():
                raise TimeoutError(f"no result after {timeout:g} s. `shoal doctor` shows where the call is.")
            return _results.keep(worker, call.result())

    def _spawn(
        self, role: str, variables: list[dict[str, str]], commands: list[str | None], **placement: Any
    ) -> list[str]:
        self._refuse_twice(role)
        offload = get_tms_env_vars() if self.exp_config and self.exp_config.enable_offload else {}
        env = [{k: str(v) for k, v in {**BASE_ENVIRONS, **offload, **own}.items()} for own in variables]
        options = {**self._options, **placement, "name": role, "env": shoal.each(env)}
        if "beside" in placement:  # which settles the hosts
            options = {key: value for key, value in options.items() if key not in ("hosts", "ray")}
        try:
            mesh = self._cluster.spawn(_Engines, len(env), **options)(self.exp_config, shoal.each(commands))
        except shoal.Error as error:
            raise exceptions.WorkerCreationError(role, _reason(error)) from error
        ids = [f"{role}/{rank}" for rank in range(len(mesh))]
        self._roles[role] = _Role(mesh, ids, variables)
        return list(ids)

    def _refuse_twice(self, role: str) -> None:
        if role in self._roles:
            raise exceptions.WorkerCreationError(role, "this role has workers already", "Delete those first.")

    def _role(self, role: str) -> _Role:
        if role not in self._roles:
            raise exceptions.WorkerNotFoundError(role)
        return self._roles[role]

    def _worker(self, worker_id: str) -> shoal.Mesh[_Engines]:
        role = self._roles.get(worker_id.rpartition("/")[0])
        if role is None or worker_id not in role.ids:
            raise exceptions.WorkerNotFoundError(worker_id)
        return role.mesh[role.ids.index(worker_id)]


def _timeout_from(kwargs: dict[str, Any]) -> float | None:
    """Takes out the options that controllers mix into a method's arguments. Shoal retries nothing."""
    kwargs.pop("max_retries", None)
    kwargs.pop("retry_delay", None)
    timeout: float | None = kwargs.pop("http_timeout", None)
    return timeout


def _start(
    worker: shoal.Mesh[_Engines], engine: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> shoal.Future[Any]:
    broadcast = (kwargs.pop("rpc_meta", None) or {}).get("broadcast")
    return worker.one(_Engines.call)(engine, method, broadcast, _results.as_arguments([list(args), kwargs]))


@contextlib.contextmanager
def _as_areals(worker_id: str, failure: Callable[[str], Exception]) -> Iterator[None]:
    try:
        yield
    except shoal.WorkerDied as error:
        raise _death(worker_id, error) from error
    except Exception as error:
        raise failure(_reason(error)) from error


def _death(worker_id: str, error: shoal.WorkerDied) -> Exception:
    code = -error.signal if error.signal else error.exit_code
    death: Exception = exceptions.WorkerFailedError(worker_id, -1 if code is None else code, str(error))
    return death


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class _Results(rtensor.HttpRTensorBackend):  # type: ignore[misc]
    """The driver's side of RTensors: a Future for each. Those of AReaL's own servers are left to HTTP.

    Asking the producer when a tensor is needed could deadlock: it may be in a collective with the reader.
    """

    def __init__(self) -> None:
        super().__init__()
        self._futures: dict[str, shoal.Future[Any]] = {}

    def keep(self, worker: shoal.Mesh[_Engines], result: Any) -> Any:
        for shard in rtensor.RTensor.collect_shards(result).get(_NODE, ()):
            self._futures[shard] = worker.one(_Engines.hand_over)(shard)
        return result

    def as_arguments(self, value: Any) -> Any:
        """Puts a marker in each RTensor's place, so that the tensor goes from worker to worker."""
        if isinstance(value, rtensor.RTensor) and value.shard.node_addr == _NODE:
            return shoal.after(self._future(value.shard)) if value.data.is_meta else value.data
        if isinstance(value, dict | list | tuple) and rtensor.RTensor.collect_shards(value):
            if isinstance(value, dict):
                return {key: self.as_arguments(item) for key, item in value.items()}
            return (list if isinstance(value, list) else tuple)(map(self.as_arguments, value))
        return value

    def fetch(self, shards: list[Any]) -> list[Any]:
        others = iter(super().fetch([shard for shard in shards if shard.node_addr != _NODE]))
        return [self._future(s).result() if s.node_addr == _NODE else next(others) for s in shards]

    async def delete(self, node_addr: str, shard_ids: list[str]) -> None:
        if node_addr != _NODE:
            await super().delete(node_addr, shard_ids)
        for shard in shard_ids:
            self._futures.pop(shard, None)

    def _future(self, shard: Any) -> shoal.Future[Any]:
        if shard.shard_id not in self._futures:
            raise shoal.Error(f"the RTensor {shard.shard_id} is used after clear_batches() freed it")
        return self._futures[shard.shard_id]


_results = _Results()


class _Engines:
    """A worker's engines, or else the server that its scheduling spec names."""

    def __init__(self, config: Any, command: str | None) -> None:
        self._engines: dict[str, Any] = {}
        self._server: subprocess.Popen[bytes] | None = None
        self._ip, self._ports = _own_address(), ["0", os.environ["MASTER_PORT"]]
        rtensor.set_backend(rtensor.HttpRTensorBackend())  # not Ray's, even if an engine starts Ray
        if command and _ENGINE_SERVER not in command:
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
        if _trains(engine) and not engine.is_data_parallel_head():
            return None  # the controller would drop it, and so never free its tensors
        return rtensor.RTensor.remotize(result, _NODE)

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


def _own_address() -> str:
    """The one from which this host reaches rank 0. Nothing is sent."""
    family, kind, _, _, first = socket.getaddrinfo(os.environ["MASTER_ADDR"], 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(first)
        return str(probe.getsockname()[0])
