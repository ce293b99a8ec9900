"""verl's worker group, on a mesh."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import ray
from verl.single_controller.base.decorator import dispatch_lazy_compute_data_proto
from verl.single_controller.ray.base import RayWorkerGroup

import shoal

from .._interface import require
from ._actor import actor_class_of, method_of
from ._batches import register_data_proto
from ._clusters import own_cluster
from ._dispatch import dispatch_by_layout
from ._handles import WorkerHandle, call_all, is_alive, mesh_of
from ._options import RequestTaker, actor_options, variables_of
from ._ray_job import memberships
from ._refs import extend_ray_get

_BASE = "verl.single_controller.ray.base"
_GROUP = f"{_BASE}:RayWorkerGroup"
_ROLE_ON_POOL = ["resource_pool", "ray_cls_with_init", "detached", "worker_env"]

require(
    "verl",
    {
        f"{_GROUP}._init_with_resource_pool": [*_ROLE_ON_POOL, "bin_pack"],
        f"{_GROUP}._init_with_subresource_pool": [*_ROLE_ON_POOL, "bin_pack"],
        f"{_GROUP}._init_with_detached_workers": ["worker_names", "worker_handles"],
        f"{_GROUP}._create_worker": [*_ROLE_ON_POOL, "rank", "pg_idx", "pg", "local_rank"],
        f"{_GROUP}._get_master_addr_port": ["pg", "bundle_index", "master_port_range"],
        f"{_GROUP}._execute_remote_single_worker": ["worker", "method_name"],
        f"{_GROUP}._bind_worker_method": ["user_defined_cls", "func_generator"],
        f"{_BASE}:RayClassWithInitArgs.__call__": ["placement_group", "placement_group_bundle_idx"],
    },
)
register_data_proto()

# Of pools that Ray does not place: the meshes that hold their hosts and GPUs.
_meshes_by_pool: weakref.WeakKeyDictionary[Any, list[shoal.Mesh[Any]]] = weakref.WeakKeyDictionary()


class ShoalWorkerGroup(RayWorkerGroup):  # type: ignore[misc]
    """Takes RayWorkerGroup's arguments, and keeps its layout, its binding of methods, `spawn` and `fuse`.

    Args:
        cluster: Where the workers run. By default one that is started for all groups, and ends at exit.
        spawn_options: More options for `Cluster.spawn`, such as `preload` or `threads`.
    """

    _master_addr: str | None
    _master_port: str | None
    _workers: list[Any]

    def __init__(
        self,
        *args: Any,
        cluster: shoal.Cluster | None = None,
        spawn_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        extend_ray_get()
        self._cluster, self._spawn_options = cluster, dict(spawn_options or {})
        # verl's base class forgets it.
        self._given_master = kwargs.get("master_addr"), kwargs.get("master_port")
        super().__init__(*args, **kwargs)
        del self._cluster  # groups are copied and sent, and a cluster cannot be

    @property
    def mesh(self) -> shoal.Mesh[Any]:
        if self._mesh is None:
            raise shoal.Error("This group was made from the handles of several, so it has no one mesh.")
        return self._mesh

    def execute_all_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._mesh is None:
            return super().execute_all_async(method_name, *args, **kwargs)
        return call_all(self._mesh, self._method(method_name), args, kwargs)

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
                dispatch_fn = functools.partial(dispatch_by_layout, *dispatch_fn.args, **dispatch_fn.keywords)
            return func_generator(*args, dispatch_fn=dispatch_fn, **kwargs)

        return super()._bind_worker_method(user_defined_cls, generate)

    def _is_worker_alive(self, worker: WorkerHandle) -> bool:
        return is_alive(worker._mesh[worker._rank])

    def _init_with_resource_pool(self, **arguments: Any) -> None:
        self._start(super()._init_with_resource_pool, **arguments)

    def _init_with_subresource_pool(self, **arguments: Any) -> None:
        self._start(super()._init_with_subresource_pool, **arguments)

    def _init_with_detached_workers(self, worker_names: object, worker_handles: list[Any] | None) -> None:
        handles = list(worker_handles or ())
        if not handles or not all(type(one) is WorkerHandle for one in handles):
            raise shoal.Error("A ShoalWorkerGroup needs a resource pool, or worker_handles from others.")
        self._mesh, self._workers, self._world_size = mesh_of(handles), handles, len(handles)

    def _get_master_addr_port(self, *args: Any, **kwargs: Any) -> None:
        """Shoal reserves a port itself, without a Ray worker that must first import verl."""
        if self._ray_master_port_range:
            super()._get_master_addr_port(*args, **kwargs)

    def _start(
        self, lay_out: Callable[..., None], resource_pool: Any, ray_cls_with_init: Any, **arguments: Any
    ) -> None:
        """`lay_out` is verl's, which chooses each rank's bundle and variables."""
        pool, role = resource_pool, ray_cls_with_init
        self._refuse_unfit(pool, arguments["detached"])
        options = {"gpus": int(self.use_gpu), **actor_options(role, self.use_gpu), **self._spawn_options}
        self.resource_pool = pool
        if self._given_master[0] is not None:
            self._master_addr, self._master_port = map(str, self._given_master)
        cluster = self._cluster or own_cluster()
        arguments |= {"resource_pool": pool, "ray_cls_with_init": RequestTaker(role.cls)}
        membership: object = None
        is_placed_by_user = self._cluster is not None or options.keys() & {"ray", "hosts", "beside"}
        if is_in_bundles := ray.is_initialized() and not is_placed_by_user:
            lay_out(**arguments)
            bundles = [request.bundle for request in self._workers]
            options["ray"], membership = {"bundles": bundles}, shoal.each(memberships(bundles))
        else:
            options = self._placement(pool) | options
            del arguments["bin_pack"]
            for rank in range(pool.world_size):
                host, local_rank = divmod(rank, pool.store[0])
                self._create_worker(rank=rank, pg_idx=host, pg=None, local_rank=local_rank, **arguments)
        options["env"] = shoal.each([variables_of(one, options.get("env", {})) for one in self._workers])

        cls = getattr(role.cls, "__ray_actor_class__", role.cls)
        spawn = cluster.spawn(actor_class_of(cls), pool.world_size, **options)
        mesh = spawn(membership, cls, role.args, role.kwargs)
        if not is_in_bundles and self.use_gpu == pool.use_gpu:
            _meshes_by_pool.setdefault(pool, []).append(mesh)
        first = mesh.variables()[0]
        self._master_addr, self._master_port = first["MASTER_ADDR"], first["MASTER_PORT"]
        self._worker_names = [f"{mesh.name}[{rank}]" for rank in range(len(mesh))]
        self._init_with_detached_workers(None, [WorkerHandle(mesh, rank) for rank in range(len(mesh))])

    def _refuse_unfit(self, pool: Any, detached: bool) -> None:
        if detached or pool.detached:
            raise shoal.Error("Shoal's workers end with their driver, so they cannot be detached.")
        if self.profile_steps and self.worker_nsight_options:
            raise shoal.Error(
                "worker_nsight_options (global_profiler.tool=nsys) are Ray's. Choose another tool, or give "
                "spawn_options={'wrapper': ['nsys', 'profile', ...]}."
            )
        if len(set(pool.store)) != 1:
            raise ValueError(f"a pool needs as many processes on each host, not {pool.store}")
        if self._given_master.count(None) == 1:
            raise ValueError("give both master_addr and master_port, or neither")

    def _placement(self, pool: Any) -> dict[str, Any]:
        """Of a pool that Ray does not place."""
        needs_ray = {
            "A pool that is split, merged or placed by Ray already": pool.pgs is not None,
            f"accelerator_type={pool.accelerator_type!r}": pool.use_gpu and pool.accelerator_type is not None,
            "master_port_range": self._ray_master_port_range and self._master_port is None,
        }
        if setting := next(filter(needs_ray.get, needs_ray), None):
            raise shoal.Error(
                f"{setting} needs Ray to place the group. Make it after ray.init(), without cluster=, and "
                "without ray, hosts or beside among the spawn_options."
            )
        neighbour = next(filter(is_alive, _meshes_by_pool.get(pool, ())), None)
        return {"beside": neighbour} if neighbour else {"hosts": len(pool.store)}


def replace_ray_groups() -> None:
    """Wherever verl makes a RayWorkerGroup in this process from now on, it makes a ShoalWorkerGroup."""
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("verl.")
            and getattr(module, "__dict__", {}).get("RayWorkerGroup") is RayWorkerGroup
        ):
            vars(module)["RayWorkerGroup"] = ShoalWorkerGroup
