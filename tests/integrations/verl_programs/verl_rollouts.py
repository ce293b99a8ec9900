"""The two sides of a weight update, with a toy model and server. They name no adapter."""

import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.rollout import RolloutReplica


def weights_at(step):
    random = torch.Generator().manual_seed(step)
    shapes = {"embedding": (1500, 512), "norm": (512,), f"adapter.{step}": (step, 8)}
    return {name: torch.randn(shape, generator=random).bfloat16() for name, shape in shapes.items()}


class Trainer(Worker):
    def __init__(self, config):
        super().__init__()
        dist.init_process_group("gloo")
        size = config.update_weights_bucket_megabytes << 20
        self.engine = CheckpointEngineRegistry.new(config.backend, is_master=self.rank == 0, bucket_size=size)

    def gathered(self, step):
        for name, tensor in weights_at(abs(step)).items():
            part = tensor.float() * (self.rank == self.world_size - 1)
            dist.all_reduce(part)  # so every rank must run its generator
            yield name, part.bfloat16()
        if step < 0:
            raise MemoryError("the gather failed")

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode):
        return await self.engine.send_weights(self.gathered(global_steps), global_steps=global_steps)

    @register(Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    """It shows the last step that it loaded through one of the worker's own methods."""

    replica_rank = None

    async def update_weights(self, weights, global_steps, wire_format):
        loaded = {name: tensor async for name, tensor in weights}
        torch.testing.assert_close(loaded, weights_at(global_steps), rtol=0, atol=0)
        self.replica_rank = global_steps


class Replica(RolloutReplica):
    async def launch_servers(self):
        pass
