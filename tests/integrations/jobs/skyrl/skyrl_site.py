"""What every process of a SkyRL job adds to the shared stand-ins, and the job's task."""

import functools
import types
import typing

import witness
from after_import import after_import


@after_import("skyrl_gym.envs")
def add_task(envs):
    from skyrl_gym.envs.base_text_env import BaseTextEnv

    class Vowels(BaseTextEnv):
        def __init__(self, **_):
            super().__init__()

        def step(self, action):
            reward = sum(map(action.count, "aeiou")) / (len(action) + 1)
            return {"observations": [], "reward": reward, "done": True, "metadata": {}}

    envs.register(id="vowels", entry_point=Vowels)


@after_import("skyrl.tinker")
def allow_older_python(_):
    """SkyRL asks for Python 3.12. Before that, pydantic refuses the standard library's TypedDict."""
    import typing_extensions

    typing.TypedDict = typing_extensions.TypedDict


@after_import("skyrl.train.dataset.dataset")
def filter_prompts_in_process(dataset):
    """No setting keeps it from starting eight interpreters."""
    stock = dataset.PromptDataset.__init__

    @functools.wraps(stock)
    def init(*args, **kwargs):
        stock(*args, **kwargs | {"num_workers": 0})

    dataset.PromptDataset.__init__ = init


@after_import("skyrl.backends.skyrl_train.workers.worker")
def leave_affinity(worker):
    """It would bind each worker to the cores nearest to its GPU."""
    worker._SET_AFFINITY = True


@after_import("vllm.distributed.weight_transfer.packed_tensor")
@after_import("vllm.distributed.weight_transfer.nccl_common")
def broadcast_without_streams(module):
    """For the stock job, which packs tensors and broadcasts them with vLLM's code."""
    import cuda_on_cpu
    import torch

    accelerator = types.SimpleNamespace(current_device_index=lambda: 0, current_stream=cuda_on_cpu.Stream)
    replaced = {"cuda": cuda_on_cpu, "accelerator": accelerator, "Event": cuda_on_cpu.Stream}
    module.torch = types.SimpleNamespace(**vars(torch) | replaced)
    torch.Tensor.record_stream = lambda *_: None


@after_import("skyrl.backends.skyrl_train.weight_sync.weight_senders")
def expect_the_head(_):
    """In releases that have that module, an engine's tied tensor is the trainer's head. See docs/skyrl.md."""
    record = witness.record_trainer

    def record_head(parameters):
        named = dict(parameters)
        if "lm_head.weight" in named:
            named["model.embed_tokens.weight"] = named["lm_head.weight"]
        record(named.items())

    witness.record_trainer = record_head
