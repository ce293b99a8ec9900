"""The settings under which verl's own loader does more to vLLM's weights than a push would."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from omegaconf import OmegaConf

from shoal import Error


def needs_verls_loader(trainer: Any, device: Any) -> bool:
    """Raises if Shoal would then have nothing to carry."""
    reasons = list(_unfit(trainer.config, trainer.actor.engine.model_config.hf_config))
    if device:
        reasons.append(f"engine_kwargs.shoal.device={device}, which asks for verl's loader")
    if reasons and trainer.rollout is not None and not trainer.config.rollout.nnodes:
        lines = "".join(f"\n  {one}" for one in reasons)
        raise Error(
            f"where all engines are colocated, checkpoint_engine.backend=shoal cannot be used with:{lines}"
        )
    return bool(reasons)


def _unfit(config: Any, hf_config: Any) -> Iterator[str]:
    def given(*keys: str) -> list[str]:
        values = {key: OmegaConf.select(config, key) for key in keys}
        return [f"{key}={value}" for key, value in values.items() if value and not OmegaConf.is_dict(value)]

    if config.rollout.name != "vllm":
        yield f"rollout.name={config.rollout.name}, since it writes only into vLLM"
    if not given("model.lora.merge"):
        for one in given("model.lora_rank", "model.lora.rank", "model.lora_adapter_path"):
            yield f"{one}, unless you also set model.lora.merge=True"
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
