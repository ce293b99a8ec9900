"""As in verl's trainers, the driver is a Ray actor. It starts no cluster itself."""

import ray


@ray.remote
class Driver:
    def run(self):
        from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool
        from verl.workers.config import CheckpointEngineConfig
        from verl_rollouts import Trainer

        import shoal
        from shoal.integrations.verl import ShoalCheckpointEngine, ShoalWorkerGroup

        role = RayClassWithInitArgs(ray.remote(Trainer), CheckpointEngineConfig(backend="shoal"))
        pool = RayResourcePool([1, 1], use_gpu=False)
        group = ShoalWorkerGroup(resource_pool=pool, ray_cls_with_init=role)
        assert (
            group.execute_all_sync("get_master_addr_port") == [(group.master_address, group.master_port)] * 2
        )
        role.update_options({"num_cpus": 2})
        special = ShoalWorkerGroup(RayResourcePool([1], accelerator_type="H20"), role)
        assert [worker.host for worker in special.mesh.status()] == ["n1"]
        assert special.mesh.variables()[0]["OMP_NUM_THREADS"] == "2"
        metadata = ray.get(group.execute_checkpoint_engine(["prepare"] * 2))
        try:
            ShoalCheckpointEngine.build_topology(1, 1, metadata)
        except shoal.Error as error:
            return str(error)


ray.init()
print(ray.get(Driver.remote().run.remote()))
