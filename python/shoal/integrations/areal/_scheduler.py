"""AReaL's scheduler interface, in the driver."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from areal.api import Job, Scheduler, Worker
from areal.api.cli_args import SchedulingSpec
from areal.infra.data_service import DataController
from areal.infra.rpc import rtensor
from areal.infra.scheduler import exceptions
from areal.infra.utils.launcher import BASE_ENVIRONS
from areal.utils import name_resolve, names
from areal.utils.offload import get_tms_env_vars

import shoal

from ._engines import ENGINE_SERVER, Engines
from ._proxy import PROXY_SERVER, Proxy
from ._tensors import results

_ACTORS = {None: Engines, ENGINE_SERVER: Engines, PROXY_SERVER: Proxy}  # by the command to fork
_CAUSE_SECONDS = 1.0  # for a rank's death to be heard of, before the errors that it gives its peers
_DEFAULTS = SchedulingSpec()
_THREADS = "OMP_NUM_THREADS"  # which the other pools follow
_SLURM_SETTINGS = ("image", "mount", "srun_additional_args", "additional_bash_cmds", "nodelist", "exclude")


@dataclass(frozen=True)
class _Role:
    mesh: shoal.Mesh[Engines]
    ids: list[str]
    variables: list[dict[str, str]]
    is_guest: bool = False
    dead: set[str] = field(default_factory=set)

    def death(self, worker_id: str, error: shoal.WorkerDied) -> Exception:
        self.dead.add(worker_id)
        code = -error.signal if error.signal else error.exit_code
        death: Exception = exceptions.WorkerFailedError(worker_id, -1 if code is None else code, str(error))
        return death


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
        rtensor.set_backend(results)
        # Its 30 s allow for one import of AReaL. Here a worker's comes before its guard's.
        DataController._WORKERS_READY_TIMEOUT = max(DataController._WORKERS_READY_TIMEOUT, 300)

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
            _refuse_slurm_settings(job.role, specs)
            variables = list(map(self._variables_of, specs))
            return self._spawn(job.role, variables, specs, Engines, gpus=gpus.pop())
        if strategy.type != "colocation":
            raise ValueError(f"a scheduling strategy is 'separation' or 'colocation', not {strategy.type!r}")
        target = self._role(strategy.target)
        if len(target.ids) != count:
            problem = f"it has {count} replicas, but '{strategy.target}', beside it, has {len(target.ids)}"
            raise exceptions.WorkerCreationError(job.role, problem)
        if strategy.fork:
            return self.fork_workers(job.role, strategy.target)
        self._refuse_twice(job.role)
        self._roles[job.role] = _Role(target.mesh, target.ids, target.variables, True, target.dead)
        return list(target.ids)

    def fork_workers(self, role: str, target_role: str, command: str | None = None) -> list[str]:
        if command not in _ACTORS:
            advice = f"It forks only {ENGINE_SERVER} and {PROXY_SERVER}."
            raise exceptions.WorkerCreationError(role, f"Shoal's scheduler cannot fork {command}", advice)
        target = self._role(target_role)
        specs = [_DEFAULTS] * len(target.ids)
        return self._spawn(role, target.variables, specs, _ACTORS[command], beside=target.mesh)

    def get_workers(self, role: str, timeout: float | None = None) -> list[Worker]:
        found = self._role(role)
        try:
            places = found.mesh.all(Engines.place)().result(timeout)
        except shoal.WaitTimeout as error:
            raise exceptions.WorkerTimeoutError(role, timeout) from error
        except shoal.WorkerDied as error:
            raise found.death(found.ids[error.rank] if error.rank >= 0 else role, error) from error
        except Exception as error:
            raise exceptions.WorkerCreationError(role, _reason(error)) from error
        return [Worker(name, ip, ports) for name, (ip, ports) in zip(found.ids, places, strict=True)]

    def raise_death(self, role: str) -> None:
        """If it has workers, and one has died. Until then it makes no call, which would hide a stall."""
        found = self._roles.get(role)
        if found and any(worker.phase == "dead" for worker in found.mesh.status()):
            self.get_workers(role)

    def delete_workers(self, role: str | None = None, reverse_order: bool = False) -> None:
        """A mesh's workers stop together, so there is no order to reverse."""
        for name in list(self._roles) if role is None else [role]:
            gone = self._roles.pop(name, None)  # controllers delete what went with its host role, too
            if gone and not gone.is_guest:
                self._roles = {key: kept for key, kept in self._roles.items() if kept.mesh is not gone.mesh}
                gone.mesh.stop(wait=False)  # AReaL deletes workers that are stuck, too

    async def set_worker_env(self, worker_id: str, env: dict[str, str]) -> None:
        worker = self._worker(worker_id)
        with self._as_areals(worker_id, lambda why: exceptions.WorkerConfigurationError(worker_id, why)):
            await worker.one(Engines.set_env)(env)

    async def create_engine(
        self, worker_id: str, engine: str, engine_name: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        worker = self._worker(worker_id)
        with self._as_areals(worker_id, lambda why: exceptions.EngineCreationError(worker_id, why)):
            await worker.one(Engines.create)(engine_name or worker_id, engine, args, kwargs)

    def call_engine(
        self, worker_id: str, method: str, engine_name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        worker, timeout = self._worker(worker_id), _timeout_from(kwargs)
        with self._as_areals(worker_id, lambda why: exceptions.EngineCallError(worker_id, method, why)):
            call = _start(worker, engine_name or worker_id, method, args, kwargs)
            return results.keep(worker, call.result(timeout))

    async def async_call_engine(
        self, worker_id: str, method: str, engine_name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        worker, timeout = self._worker(worker_id), _timeout_from(kwargs)
        role = self._role_of(worker_id)
        if method == "destroy" and role.dead:
            return None  # the others would wait for it. The controller deletes them next.
        with self._as_areals(worker_id, lambda why: exceptions.EngineCallError(worker_id, method, why)):
            call = _start(worker, engine_name or worker_id, method, args, kwargs)
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(call, timeout)
            except asyncio.CancelledError:
                call.cancel()  # a controller reads one rank's error, and drops the other ranks' calls
                raise
            except Exception as error:
                if len(role.ids) > 1 and not isinstance(error, shoal.WorkerDied):
                    await asyncio.sleep(_CAUSE_SECONDS)
                raise
            if not call.done():
                raise TimeoutError(f"no result after {timeout:g} s. `shoal doctor` shows where the call is.")
            return results.keep(worker, call.result())

    def _variables_of(self, spec: Any) -> dict[str, str]:
        """AReaL's default for `cpu` takes no account of the host, so there Shoal's own share stands."""
        is_settled = spec.cpu in (0, _DEFAULTS.cpu) or "threads" in self._options or _THREADS in os.environ
        return {**({} if is_settled else {_THREADS: str(spec.cpu)}), **spec.env_vars}

    def _spawn(
        self, role: str, variables: list[dict[str, str]], specs: list[Any], actor: Any, **placement: Any
    ) -> list[str]:
        self._refuse_twice(role)
        offload = get_tms_env_vars() if self.exp_config and self.exp_config.enable_offload else {}
        env = [{k: str(v) for k, v in {**BASE_ENVIRONS, **offload, **own}.items()} for own in variables]
        options = {**self._options, **placement, "name": role, "env": shoal.each(env)}
        if "beside" in placement:  # which settles the hosts
            options = {key: value for key, value in options.items() if key not in ("hosts", "ray")}
        commands, ports = shoal.each([s.cmd for s in specs]), shoal.each([s.port_count for s in specs])
        try:
            mesh = self._cluster.spawn(actor, len(env), **options)(self.exp_config, commands, ports)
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

    def _role_of(self, worker_id: str) -> _Role:
        role = self._roles.get(worker_id.rpartition("/")[0])
        if role is None or worker_id not in role.ids:
            raise exceptions.WorkerNotFoundError(worker_id)
        return role

    def _worker(self, worker_id: str) -> shoal.Mesh[Engines]:
        role = self._role_of(worker_id)
        return role.mesh[role.ids.index(worker_id)]

    @contextlib.contextmanager
    def _as_areals(self, worker_id: str, failure: Callable[[str], Exception]) -> Iterator[None]:
        role = self._role_of(worker_id)
        try:
            yield
        except shoal.WorkerDied as error:
            raise role.death(worker_id, error) from error
        except Exception as error:
            raise failure(_reason(error)) from error


def _refuse_slurm_settings(role: str, specs: list[Any]) -> None:
    """Outside SLURM they mean nothing to AReaL either."""
    for name in _SLURM_SETTINGS if "SLURM_JOB_ID" in os.environ else ():
        if any(getattr(spec, name) and getattr(spec, name) != getattr(_DEFAULTS, name) for spec in specs):
            problem = f"its scheduling spec sets `{name}`, which only AReaL's SLURM scheduler can follow"
            advice = (
                "Leave it out. Choose nodes when you allocate, and give options to shoal.start(srun=...)."
            )
            raise exceptions.WorkerCreationError(role, problem, advice)


def _timeout_from(kwargs: dict[str, Any]) -> float | None:
    """Takes out the options that controllers mix into a method's arguments. Shoal retries nothing."""
    kwargs.pop("max_retries", None)
    kwargs.pop("retry_delay", None)
    timeout: float | None = kwargs.pop("http_timeout", None)
    return timeout


def _start(
    worker: shoal.Mesh[Engines], engine: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> shoal.Future[Any]:
    broadcast = (kwargs.pop("rpc_meta", None) or {}).get("broadcast")
    return worker.one(Engines.call)(engine, method, broadcast, results.as_arguments([list(args), kwargs]))


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
