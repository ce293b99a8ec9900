"""SkyRL's FSDP policy worker, but for its start, which needs GPUs."""

from types import SimpleNamespace

import refit_model
import torch
from skyrl.backends.skyrl_train.distributed.dispatch import MeshRank
from skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker import FSDPPolicyWorkerBase


class PolicyOnCpu(FSDPPolicyWorkerBase):
    def init_worker_process_group(self):
        torch.distributed.init_process_group("gloo")
        size = self._world_size
        self.mesh_rank = MeshRank(dp=self._rank, sp=0, tp=0, pp=0, world_size=size, dp_size=size, pp_size=1)

    def init_model(self):
        self.model = SimpleNamespace(model=refit_model.sharded())
        self._is_lora = self._is_multimodal_lm_only = False
        torch.cuda.current_device = lambda: "cpu"  # where SkyRL's extractor gathers each weight

    def train(self):
        refit_model.train(self.model.model)

    def run_out_of_memory(self):
        """On rank 0 alone, as it stages a weight."""

        def add(*args):
            raise torch.OutOfMemoryError("no room for a copy")

        if end := self._weight_transfer_sender._end:
            end._bucket.add = add

    def _set_numa_affinity(self, rank):
        pass
