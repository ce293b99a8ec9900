"""One worker of a vLLM engine, in this process: its start, its sleep, and how it takes weights."""

import os
import typing
from typing import Any

import torch

from shoal.integrations.vllm import ChannelTarget
from shoal.recipes._process_group import init_process_group
from shoal.recipes.grpo._model.policy import inference_dtype, lora_config
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options

_PEFT_PREFIX = "base_model.model."  # which the trainer's names lack

# Shares of a GPU. A colocated trainer keeps its weights and Adam's state there, and may add gradients.
_ALONE, _BESIDE_TRAINER, _OF_FREE_IN_TURNS = 0.85, 0.3, 0.6


class VllmEngine:
    """Under tensor parallelism each rank has one, and all of an engine's ranks must make the same calls."""

    def __init__(self, start: Pretrained, options: Options) -> None:
        # In this process, so that pushed tensors reach the model without another hop.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if options.tensor_parallel > 1:  # vLLM cuts it into engines of consecutive ranks
            init_process_group("gloo" if options.device == "cpu" else "cpu:gloo,cuda:nccl")

        model = start.model(device_map="meta")
        if options.lora:
            model = _adapted(model, start, options)
        self._sleeps = options.takes_turns and _can_sleep()
        self._cache_is_asleep = self._weights_are_asleep = False
        self.llm: Any = vllm.LLM(
            str(start.folder),
            dtype=str(inference_dtype(options)).removeprefix("torch."),
            skip_tokenizer_init=True,
            generation_config="vllm",  # not the model's top-k or penalties, which the trainer doesn't apply
            logprobs_mode="processed_logprobs",  # after the temperature and top-p
            max_model_len=start.longest_sequence,
            gpu_memory_utilization=options.vllm_memory or self._memory_share(options),
            enforce_eager=options.device == "cpu",  # on a GPU, it compiles and captures CUDA graphs
            enable_sleep_mode=self._sleeps,
            tensor_parallel_size=options.tensor_parallel,
            distributed_executor_backend="external_launcher" if options.tensor_parallel > 1 else "uni",
            **(_lora_settings(model) if options.lora else {}),
        )
        self._target = ChannelTarget(self.llm, model, adapter="policy" if options.lora else None)
        self.lora_request = self._target.lora_request

    def weights(self) -> dict[str, Any]:
        """Where a push is to write. It wakes the weights alone, which leaves the trainer room to send."""
        if self._weights_are_asleep:
            self.llm.wake_up(tags=["weights"])
            self._weights_are_asleep = False
        return {name.removeprefix(_PEFT_PREFIX): one for name, one in self._target.weights().items()}

    def pushed(self, version: int) -> None:
        """Also empties the prefix cache."""
        self._target.pushed(version)

    def sleep(self) -> None:
        """Frees the GPU, if a trainer takes turns on it."""
        if self._sleeps and not self._weights_are_asleep:
            self.wake()  # vLLM cannot fall asleep from half awake, as after a push
            self.llm.sleep(level=1)  # which keeps the weights in host memory, since no push may follow
            self._cache_is_asleep = self._weights_are_asleep = True

    def wake(self) -> None:
        if self._cache_is_asleep:
            self.llm.wake_up()  # without tags, since releases differ in which others they have
            self._cache_is_asleep = self._weights_are_asleep = False

    def _memory_share(self, options: Options) -> float:
        if self._sleeps and options.device == "cuda":
            free, total = torch.cuda.mem_get_info()
            return _OF_FREE_IN_TURNS * free / total
        return _BESIDE_TRAINER if options.colocate else _ALONE


def _can_sleep() -> bool:
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # which may bring an allocator
    return bool(current_platform.is_sleep_mode_available())


def _adapted(base: Any, start: Pretrained, options: Options) -> Any:
    """The base stays on the meta device, and the adapters get what they compute at the start."""
    import peft

    config = peft.PeftConfig.from_pretrained(start.adapter) if start.adapter else lora_config(options)
    config.inference_mode = False
    model = peft.get_peft_model(base, config)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.requires_grad:  # new adapters add nothing to their base, and neither do zeros
                setattr(module, name, torch.nn.Parameter(torch.zeros_like(weight, device=options.device)))
    if start.adapter:
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(start.adapter), device="cpu"))
    return model


def _lora_settings(model: Any) -> dict[str, Any]:
    from vllm.config.lora import MaxLoRARanks

    config = model.active_peft_config
    rank = max([config.r, *config.rank_pattern.values()])
    room = min((one for one in typing.get_args(MaxLoRARanks) if one >= rank), default=rank)
    return {"enable_lora": True, "max_lora_rank": room}
