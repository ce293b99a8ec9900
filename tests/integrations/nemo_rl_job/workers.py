"""Workers made of NeMo-RL's own refit mixins. Its whole workers need GPUs and vLLM."""

import os
from types import SimpleNamespace

import ray
import refit_model
import torch
import torch.distributed as dist
from nemo_rl.models.generation.vllm.checkpoint_engine import (
    VllmCheckpointEngineMixin,
    VllmCheckpointEngineRpcMixin,
)
from nemo_rl.models.policy.workers.checkpoint_engine import (
    DTensorCheckpointEngineSendMixin,
    PolicyCheckpointEngineMixin,
)


def do_without_cuda():
    """The mixins size buckets by the GPU's memory, mark ranges for its profiler, and wait for its stream."""
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(total_memory=100 << 20)
    torch.cuda.current_stream = lambda: SimpleNamespace(synchronize=lambda: None)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *name: None


@ray.remote
class Policy(DTensorCheckpointEngineSendMixin, PolicyCheckpointEngineMixin):
    cpu_offload = False

    def __init__(self):
        dist.init_process_group("gloo")
        self.rank, self.model = dist.get_rank(), refit_model.sharded()
        do_without_cuda()

    def train(self):
        refit_model.train(self.model)
        dist.barrier()  # which a rank left behind in an earlier gather would never reach

    def _checkpoint_engine_params(self):
        return ((name, shard.full_tensor().bfloat16()) for name, shard in self.model.state_dict().items())


class Extension(VllmCheckpointEngineMixin):
    def __init__(self):
        self.loaded, self.fault = [], None

    def collective_rpc(self, method, args):
        return [getattr(self, method)(*args)]

    def _load_weights(self, batch):
        if self.fault == "failing":
            raise ValueError("no room for these weights")
        if self.fault == "dying":
            os._exit(1)
        self.loaded += batch

    def _maybe_process_fp8_kv_cache(self):
        pass


@ray.remote
class Generation(VllmCheckpointEngineRpcMixin):
    def __init__(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # as in one engine
        self.llm = Extension()
        do_without_cuda()

    def expect(self, fault):
        self.llm.loaded, self.llm.fault = [], fault

    def holds(self, step):
        return refit_model.holds(self.llm.loaded, step)
