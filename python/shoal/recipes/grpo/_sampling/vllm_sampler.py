"""The recipe's sampler on vLLM."""

import os
from typing import Any

import torch

from shoal import rollouts
from shoal.integrations.transformers import stop_tokens
from shoal.recipes import BadInput
from shoal.recipes.grpo._model.policy import STEPS_LEARNT, inference_dtype, lora_config
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options

_PEFT_PREFIX = "base_model.model."  # which the trainer's names lack

# Shares of a GPU. A colocated trainer keeps its weights and Adam's state there, and may add gradients.
_ALONE, _BESIDE_TRAINER, _OF_FREE_IN_TURNS = 0.85, 0.3, 0.6


class VllmSampler(rollouts.VllmSampler):
    def __init__(self, start: Pretrained, options: Options) -> None:
        self._steps_learnt = torch.zeros(1, dtype=torch.int64)
        try:
            if options.device == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            sleeps = options.takes_turns and _can_sleep()
            super().__init__(
                start.folder,
                adapter=start.adapter or (lora_config(options) if options.lora else None),
                stops=stop_tokens(start.folder, start.tokenizer()),
                dtype=str(inference_dtype(options)).removeprefix("torch."),
                max_model_len=start.longest_sequence,
                gpu_memory_utilization=options.vllm_memory or _memory_share(options, sleeps),
                enforce_eager=options.device == "cpu",  # on a GPU, it compiles and captures CUDA graphs
                enable_sleep_mode=sleeps,
            )
            self._check(rollouts.Request([0], 1, 0, temperature=options.temperature, top_p=options.top_p))
        except Exception as error:  # each of vLLM's layers has its own
            cause = " ".join(str(error).split()).removesuffix(".") or type(error).__name__
            advice = ". --vllm-memory sets its share of the device" if "memory" in cause.lower() else ""
            raise BadInput(f"vLLM cannot serve {start.name}: {cause}{advice}") from error

    def weights(self) -> dict[str, Any]:
        named = {name.removeprefix(_PEFT_PREFIX): one for name, one in super().weights().items()}
        return named | {STEPS_LEARNT: self._steps_learnt}

    def version(self) -> int:
        return int(self._steps_learnt)


def _memory_share(options: Options, sleeps: bool) -> float:
    if sleeps and options.device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return _OF_FREE_IN_TURNS * free / total
    return _BESIDE_TRAINER if options.colocate else _ALONE


def _can_sleep() -> bool:
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # which may bring an allocator
    return bool(current_platform.is_sleep_mode_available())
