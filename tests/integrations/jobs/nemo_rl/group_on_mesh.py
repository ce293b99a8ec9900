"""A pytest plugin that gives NeMo-RL's own tests a `RayWorkerGroup` whose workers are a Shoal mesh.

It is not for jobs: NeMo-RL's real workers ask Ray for their GPUs, and vLLM's for their placement group.
"""

import os
import pkgutil

import pytest
import ray
from nemo_rl.distributed import worker_groups
from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env

import shoal
from shoal.integrations.verl._actor import actor_class_of
from shoal.integrations.verl._handles import WorkerHandle
from shoal.integrations.verl._refs import extend_ray_get


class GroupOnMesh(worker_groups.RayWorkerGroup):
    """It keeps NeMo-RL's ways to call the workers, and changes how they start and end."""

    shoal_cluster = None

    def _create_workers_from_bundle_indices(self, remote_worker_builder, bundle_indices_list, env_vars):
        builder = remote_worker_builder
        remote = pkgutil.resolve_name(builder.ray_actor_class_fqn)
        cls, variables, keywords = remote.__ray_actor_class__, [], []
        decorated = remote._default_options.get("runtime_env", {}).get("env_vars", {})
        for node, bundles in bundle_indices_list:
            self.dp_leader_worker_indices.append(len(variables))
            for bundle in bundles:
                own, added = self._configured(cls, (node, bundles) if bundle == bundles[0] else None)
                place = {"NODE_RANK": str(node), "LOCAL_RANK": str(bundle)}
                defaults = {name: value for name, value in decorated.items() if name not in os.environ}
                variables.append(defaults | env_vars | place | own)
                keywords.append(builder.kwargs | added)
        self.mesh = self.shoal_cluster.spawn(
            actor_class_of(cls),
            len(variables),
            env=shoal.each(variables),
            python=get_actor_python_env(builder.ray_actor_class_fqn),
        )(None, cls, builder.args, shoal.each(keywords))
        first = self.mesh.variables()[0]
        self.master_address, self.master_port = first["MASTER_ADDR"], int(first["MASTER_PORT"])
        self.world_size = len(self.mesh)
        self._workers = [WorkerHandle(self.mesh, rank) for rank in range(self.world_size)]

    def _configured(self, cls, bundles):
        """The variables and constructor's keywords that a worker class asks for."""
        if not hasattr(cls, "configure_worker"):
            return {}, {}
        assert not self.cluster.use_gpus
        return cls.configure_worker(0, bundles, self.cluster.num_gpus_per_node)[1:3]

    def shutdown(self, force):
        self.mesh.stop()
        self._workers = []
        return True


worker_groups.RayWorkerGroup = GroupOnMesh
extend_ray_get()


@pytest.fixture(scope="session", autouse=True)
def _clusters():
    """The tests' virtual clusters are Ray's, and NeMo-RL puts shared arguments in Ray's store."""
    with shoal.start("local") as GroupOnMesh.shoal_cluster:
        ray.init()
        yield
    assert not ray._private.state.actors(), "a worker ran on Ray"
