"""The part of vLLM's NCCL communicator through which frameworks broadcast weights."""

import datetime

import torch.distributed as dist


class Communicator:
    available, disabled = True, False

    def __init__(self, group, device=None, library_path=None):
        self.group, self.rank, self.world_size, self.device = group, group.rank, group.world_size, "cpu"
        store, patience = dist.PrefixStore("gloo", group.store), datetime.timedelta(minutes=10)
        self._gloo = dist.ProcessGroupGloo(store, group.rank, group.world_size, patience)

    def broadcast(self, tensor, src, stream=None):
        self._gloo.broadcast(tensor, src).wait()
