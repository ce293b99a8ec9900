"""AReaL has a CPU platform of its own. These are what else its job lacks here."""

import sys
import types
from importlib.machinery import ModuleSpec

from after_import import after_import

# Its trainers import these logging services, and call them even when they are disabled.
for name in "swanlab", "tensorboardX", "trackio", "wandb":
    sys.modules[name] = service = types.ModuleType(name)
    service.__spec__ = ModuleSpec(name, None)
    service.init = service.log = service.finish = service.SummaryWriter = lambda *_, **__: None
sys.modules["flash_attn"] = None  # or this vLLM would look for kernels in the other jobs' stand-in


@after_import("vllm.v1.worker.cpu_worker")
def _name_the_device(module):
    """As a GPU's worker does."""
    init_device = module.CPUWorker.init_device

    def init_and_name(worker):
        init_device(worker)
        worker.device = worker.model_runner.device

    module.CPUWorker.init_device = init_and_name


@after_import("transformers.models.llama.modeling_llama")
def _keep_packed_sequences_apart(llama):
    """AReaL gives empty masks, for FlashAttention. Given none, transformers makes one from the positions."""
    create = llama.create_causal_mask
    llama.create_causal_mask = lambda **arguments: create(**arguments | {"attention_mask": None})
