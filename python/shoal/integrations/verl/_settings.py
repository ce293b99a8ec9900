"""The settings under which verl's own loader does more to vLLM's weights than a push would."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from omegaconf import OmegaConf

from shoal import Error

_LORA = "model.lora_rank", "model.lora.rank", "model.lora_adapter_path"


def needs_verls_loader(trainer: Any, device: Any) -> bool:
    """Raises if Shoal would have nothing to carry, or not what is trained."""
    if not _given(trainer.config, "model.lora.merge") and (adapter := _given(trainer.config, *_LORA)):
        raise Error(
            f"checkpoint_engine.backend=shoal cannot be used with {adapter[0]}, unless you also set "
            "model.lora.merge=True: verl gives a checkpoint engine only the frozen base."
        )
    reasons = list(_unfit(trainer.config, trainer.actor.engine.model_config.hf_config))
    if device:
        reasons.append(f"engine_kwargs.shoal.device={device}, which asks for verl's loader")
    if reasons and trainer.rollout is not None and not trainer.config.rollout.nnodes:
        lines = "".join(f"\n  {one}" for one in reasons)
        raise Error(
            f"where all engines are colocated, checkpoint_engine.backend=shoal cannot be used with:{lines}"
        )
    return bool(reasons)


def _given(config: Any, *keys: str) -> list[str]:
    values = {key: OmegaConf.select(config, key) for key in keys}
    return [f"{key}={value}" for key, value in values.items() if value and not OmegaConf.is_dict(value)]


def _unfit(config: Any, hf_config: Any) -> Iterator[str]:
    given = functools.partial(_given, config)
    if config.rollout.name != "vllm":
        yield f"rollout.name={config.rollout.name}, since it writes only into vLLM"
    schemes = [f"rollout.quantization{part}" for part in ("", ".linear", ".moe", ".config_file")]
    quantized = given(*schemes, "rollout.qat.enable")
    if any(getattr(one, "quantization_config", None) for one in (hf_config, hf_config.get_text_config())):
        quantized.append("a model.path that is stored quantized")
    for one in quantized:
        yield f"{one}, since verl quantizes and loads those weights in its own way"
    drafts = given("rollout.mtp.enable_rollout") if given("rollout.mtp.enable") else []
    if "mtp" in str(OmegaConf.select(config, key := "rollout.engine_kwargs.vllm.speculative_config")):
        drafts.append(key)
    for one in drafts:
        yield f"{one}, since it does not update a draft model"
    if (
        torch.version.hip
        and config.rollout.expert_parallel_size > 1
        and "dummy" in config.rollout.load_format
    ):
        yield "rollout.load_format=dummy, which on ROCm erases the map of experts; set it to auto"
