"""The language model, as samplers, trainers and the reference all hold it."""

from typing import Any, cast

import torch
from torch import Tensor

from shoal.integrations.transformers import limit_kernel_caches
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options

STEPS_LEARNT = "steps_learnt"  # travels with the weights, so that a sample can say how stale it is


class Policy:
    def __init__(self, start: Pretrained, options: Options, dtype: torch.dtype) -> None:
        """The model is left on the CPU."""
        # With a padding mask, cuDNN's attention gives NaN gradients on Hopper and wrong text on Blackwell.
        torch.backends.cuda.enable_cudnn_sdp(False)
        limit_kernel_caches()
        self.options = options
        self.device = torch.device(options.device)
        if options.staleness and options.device == "cpu":  # two roles compute at once
            torch.set_num_threads(max(1, torch.get_num_threads() // 2))
        self.model: Any = self._load(start, dtype)
        self.adapted: Any = None  # peft's wrapper, which changes `model` in place
        if options.lora or start.adapter:
            self._adapt(start)
        self.model.train(False)  # no dropout, so that all roles agree
        self.steps_learnt = torch.zeros(1, dtype=torch.int64)

    def trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def weights(self) -> dict[str, Tensor]:
        return {STEPS_LEARNT: self.steps_learnt} | {name: w.detach() for name, w in self.trained().items()}

    def _load(self, start: Pretrained, dtype: torch.dtype) -> Any:
        return start.model(dtype=dtype)

    def _adapt(self, start: Pretrained) -> None:
        import peft

        if start.adapter:
            self.adapted = peft.PeftModel.from_pretrained(self.model, start.adapter, is_trainable=True)
            return
        torch.manual_seed(self.options.seed)  # replicas must start equal
        config = lora_config(self.options)
        self.adapted = peft.get_peft_model(self.model, config)
        config.base_model_name_or_path = start.portable_name


def lora_config(options: Options) -> Any:
    import peft

    rank = cast(int, options.lora)
    alpha, targets = options.lora_alpha or 2 * rank, options.lora_layers or "all-linear"
    return peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")


def inference_dtype(options: Options) -> torch.dtype:
    """What every role computes in. Ask in the worker, whose processor may not be the driver's."""
    is_auto = options.dtype == "auto"
    halves = _has_bfloat16(options.device) if is_auto else options.dtype == "bfloat16"
    return torch.bfloat16 if halves else torch.float32


def _has_bfloat16(device: str) -> bool:
    """Emulated, it is slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
