"""verl's worker group, on a mesh."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import ray
from verl.protocol import BatchData
from verl.single_controller.base.decorator import dispatch_lazy_compute_data_proto
from verl.single_controller.ray.base import RayWorkerGroup

import shoal

from ._actor import actor_class_of, method_of, outgoing
from ._batches import register_data_proto
from ._refs import Call, Ref, extend_ray_get

# The meshes that hold each resource pool's hosts and GPUs.
_meshes_by_pool: weakref.WeakKeyDictionary[Any, list[shoal.Mesh[Any]]] = weakref.WeakKeyDictionary()

# verl replaces these with its own on Ray too.
_REPLACED_OPTIONS = {"name", "runtime_env"}
_TOKEN_AMOUNT = 1e-4  # of a resource that only picks the hosts, as verl asks for

register_data_proto()


@functools.cache
def _own_cluster() -> tuple[shoal.Cluster, bool]:
    """And whether it is on Ray, to which it has then connected."""
    return shoal.start(), ray.is_initialized()


class ShoalWorkerGroup(RayWorkerGroup):  # type: ignore[misc]
    """Takes RayWorkerGroup's arguments, and keeps its binding of methods, `spawn` and `fuse`.

    Args:
        cluster: Where the workers run. By default one that is started for all groups, and ends at exit.
        spawn_options: More options for `Cluster.spawn`, such as `preload` or `threads`.
    """

    mesh: shoal.Mesh[Any]
    _master_port: str | None

    def __init__(
        self,
        *args: Any,
        cluster: shoal.Cluster | None = None,
        spawn_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        extend_ray_get()
        self._cluster, self._spawn_options = cluster, dict(spawn_options or {})
        super().__init__(*args, **kwargs)
        del self._cluster  # groups are copied and sent, and a cluster cannot be

    def execute_all_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Ref]:
        size = len(self._workers)
        is_dealt = all(isinstance(value, list) and len(value) == size for value in (*args, *kwargs.values()))
        call = _call(self.mesh, self._method(method_name), _by_rank if is_dealt else _argument, args, kwargs)
        return [Ref(call, rank) for rank in range(size)]

    def _execute_remote_single_worker(
        self, worker: Any, method_name: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        return getattr(worker, self._method(method_name)).remote(*args, **kwargs)

    def _method(self, name: str) -> str:
        is_of_part = self.fused_worker_used and name not in self.method_names
        return method_of(self.sub_cls_name if is_of_part else "", name)

    def _bind_worker_method(self, user_defined_cls: type, func_generator: Callable[..., Any]) -> Any:
        def generate(*args: Any, dispatch_fn: Any, **kwargs: Any) -> Any:
            if getattr(dispatch_fn, "func", None) is dispatch_lazy_compute_data_proto:
                dispatch_fn = functools.partial(_dispatch_by_layout, *dispatch_fn.args)
            return func_generator(*args, dispatch_fn=dispatch_fn, **kwargs)

        return super()._bind_worker_method(user_defined_cls, generate)

    def _is_worker_alive(self, worker: WorkerHandle) -> bool:
        return _is_alive(worker._mesh[worker._rank])

    def _init_with_resource_pool(
        self,
        resource_pool: Any,
        ray_cls_with_init: Any,
        bin_pack: bool,
        detached: bool,
        worker_env: Any = None,
    ) -> None:
        if detached or resource_pool.detached:
            raise shoal.Error("Shoal's workers end with their driver, so they cannot be detached.")
        if self.profile_steps and self.worker_nsight_options:
            raise shoal.Error(
                "worker_nsight_options are Ray's. Give spawn_options={'wrapper': ['nsys', 'profile', ...]}."
            )
        if self.use_gpu and not resource_pool.use_gpu:
            raise ValueError("the group asks for GPUs, and its resource pool has none")
        if len(set(resource_pool.store)) != 1:
            raise ValueError(f"a pool needs as many processes on each host, not {resource_pool.store}")
        if self._ray_master_port_range and self._master_port is None:
            raise shoal.Error("Shoal cannot keep to master_port_range. Give master_addr and master_port.")
        self.resource_pool = resource_pool
        meshes = _meshes_by_pool.setdefault(resource_pool, [])
        neighbour = next(filter(_is_alive, meshes), None)
        options = {
            **({"beside": neighbour} if neighbour else self._placement(resource_pool)),
            "gpus": int(self.use_gpu),
            **_actor_options(ray_cls_with_init, self.use_gpu),
            **self._spawn_options,
            "env": self._variables({**self._spawn_options.get("env", {}), **(worker_env or {})}),
        }
        cls = getattr(ray_cls_with_init.cls, "__ray_actor_class__", ray_cls_with_init.cls)
        spawn = (self._cluster or _own_cluster()[0]).spawn(
            actor_class_of(cls), resource_pool.world_size, **options
        )
        mesh = spawn(cls, ray_cls_with_init.args, ray_cls_with_init.kwargs)
        if self.use_gpu == resource_pool.use_gpu:
            meshes.append(mesh)
        first = mesh.variables()[0]
        self._master_addr, self._master_port = first["MASTER_ADDR"], first["MASTER_PORT"]
        self._worker_names = [f"{mesh.name}[{rank}]" for rank in range(len(mesh))]
        self._init_with_detached_workers(None, [WorkerHandle(mesh, rank) for rank in range(len(mesh))])

    def _placement(self, pool: Any) -> dict[str, Any]:
        placement: dict[str, Any] = {"hosts": len(pool.store)}
        if not pool.use_gpu or pool.accelerator_type is None:
            return placement
        # Other engines would pass over what is asked of Ray, and a given cluster's engine is not known here.
        if self._cluster or "ray" in self._spawn_options or not _own_cluster()[1]:
            raise shoal.Error(
                f"accelerator_type={pool.accelerator_type!r} needs the group's own cluster, started after "
                "ray.init(), and no other options for Ray. Otherwise leave it out, and ask for the resource "
                "in spawn_options={'ray': {'resources': ...}}."
            )
        return placement | {"ray": {"resources": {pool.accelerator_type: _TOKEN_AMOUNT}}}

    def _init_with_subresource_pool(self, *args: Any, **kwargs: Any) -> None:
        raise shoal.Error(
            "A split resource pool is a part of Ray's placement groups. Use a pool for each part."
        )

    def _init_with_detached_workers(self, worker_names: object, worker_handles: list[Any] | None) -> None:
        handles = list(worker_handles or ())
        if not handles or not all(
            type(one) is WorkerHandle and one._mesh is handles[0]._mesh for one in handles
        ):
            raise shoal.Error("A ShoalWorkerGroup needs a resource pool, or worker_handles from one other.")
        whole, ranks = handles[0]._mesh, [handle._rank for handle in handles]
        self.mesh = whole if ranks == list(range(len(whole))) else whole[ranks]
        self._workers, self._world_size = handles, len(handles)

    def _variables(self, given: dict[str, str | None]) -> dict[str, str | None]:
        """As verl's workers find them under Ray."""
        fixed = {
            "WG_PREFIX": self.name_prefix,
            "WG_BACKEND": "ray",
            "RAY_LOCAL_WORLD_SIZE": str(self.resource_pool.store[0]),
        }
        if taken := given.keys() & {*fixed, "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
            raise ValueError(f"the group sets {', '.join(sorted(taken))} itself, so worker_env may not")
        if (self._master_addr is None) != (self._master_port is None):
            raise ValueError("give both master_addr and master_port, or neither")
        if self._master_addr is not None:
            fixed |= {"MASTER_ADDR": self._master_addr, "MASTER_PORT": str(self._master_port)}
        # With one of these, a Worker would ask Ray for its GPU.
        unset = {name: None for name in (*os.environ, *given) if name.startswith("RAY_EXPERIMENTAL_NOSET_")}
        return {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **given, **fixed, **unset}


class WorkerHandle:
    """One worker, called as a Ray actor is: `handle.method.remote(...)`."""

    def __init__(self, mesh: shoal.Mesh[Any], rank: int) -> None:
        self._mesh, self._rank = mesh, rank

    def __getattr__(self, name: str) -> Any:
        if name == "__ray_call__":
            raise shoal.Error(
                "This worker runs on Shoal, and verl's rollout servers can share only a Ray actor's GPU. "
                "Use RayWorkerGroup for a group that hosts a rollout."
            )
        if name.startswith("__"):
            raise AttributeError(name)
        mesh = self._mesh[self._rank]
        mesh.all(name)  # raises for a method that the worker lacks
        return SimpleNamespace(
            remote=lambda *args, **kwargs: Ref(_call(mesh, name, _argument, args, kwargs), 0)
        )

    def __deepcopy__(self, memo: object) -> WorkerHandle:
        return self


def _actor_options(role: Any, use_gpu: bool) -> dict[str, Any]:
    """Ray's options for a role's actors, as those of `spawn`."""
    given = {**getattr(role.cls, "_default_options", {}), **role._options, **role._additional_resource}
    replaced = _REPLACED_OPTIONS | ({"num_gpus"} if use_gpu else set())
    asked = {name: value for name, value in given.items() if value and name not in replaced}
    cpus = asked.pop("num_cpus", None)
    if asked:
        raise shoal.Error(
            f"Shoal's workers cannot follow Ray's actor options {asked}. Leave them out; "
            "spawn_options= takes Shoal's own, such as resources in {'ray': {'resources': ...}}."
        )
    return {"threads": max(1, int(cpus))} if cpus else {}


def _is_alive(mesh: shoal.Mesh[Any]) -> bool:
    try:
        return all(worker.phase not in ("dead", "stopped") for worker in mesh.status())
    except shoal.Error:
        return False


def _call(
    mesh: shoal.Mesh[Any], method: str, send: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]
) -> Call:
    return Call(mesh.all(method)(*map(send, args), **{key: send(value) for key, value in kwargs.items()}))


def _argument(value: Any) -> Any:
    return outgoing(ray.get(value) if type(value) is ray.ObjectRef else value)


def _by_rank(values: list[Any]) -> Any:
    """Ranks that get the same object share one copy of it."""
    distinct = {id(value): value for value in values}
    if len(distinct) == 1:
        return _argument(values[0])
    sent = {key: _argument(value) for key, value in distinct.items()}
    return shoal.each([sent[id(value)] for value in values])


def _dispatch_by_layout(layout: str, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of verl's own, which puts each piece in Ray's object store."""
    if layout not in group._dispatch_info:
        group._dispatch_info[layout] = group._query_dispatch_info(layout)
    piece_of_rank = group._dispatch_info[layout]

    def deal(value: Any) -> list[Any]:
        if not (batch := BatchData(value)).is_chunkable():
            raise TypeError(f"layout '{layout}' cuts every argument, and cannot cut a {type(value).__name__}")
        pieces = batch.chunk(max(piece_of_rank) + 1)
        return [pieces[index] for index in piece_of_rank]

    return [deal(value) for value in args], {key: deal(value) for key, value in kwargs.items()}
