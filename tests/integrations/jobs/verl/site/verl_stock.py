"""What verl's own weight sync and loader need here."""

import datetime
import os
import types

from after_import import after_import


class Collective:
    """The part of `ray.util.collective` that verl's NCCL engine calls, over gloo."""

    _group = None

    def is_group_initialized(self, name):
        return self._group is not None

    def init_collective_group(self, size, rank, backend, name):
        import torch.distributed as dist

        store = dist.FileStore(os.path.join(os.environ["JOB_NOTES"], f"collective-{name}"), size)
        self._group = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(minutes=10))

    def barrier(self, name):
        self._group.barrier().wait()

    def broadcast(self, tensor, src_rank, group_name):
        self._group.broadcast(tensor, src_rank).wait()


@after_import("verl.checkpoint_engine.nccl_checkpoint_engine")
def _over_gloo(module):
    torch = module.torch
    module.collective = Collective()
    module.cp = types.SimpleNamespace(zeros=torch.zeros, uint8=torch.uint8, asarray=torch.as_tensor)


@after_import("vllm.model_executor.model_loader.reload")
def _reload_in_place(module):
    """verl 0.10 calls two functions that came with vLLM 0.34, where it has them load in place."""

    def finish_reload(model, model_config, device):
        model.lm_head.quant_method.process_weights_after_loading(model.lm_head)  # the CPU's packed copy

    module.start_reload, module.finish_reload = lambda model: None, finish_reload
