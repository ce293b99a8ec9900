"""The settings of SkyRL's that bear on its weight sync. Older releases lack some of them."""

from __future__ import annotations

from typing import Any

from shoal import Error

from .._drafts import has_draft_model

EXTENSION = "shoal.integrations.skyrl.InferenceWorker"
ENGINE = "generator.inference_engine"


def check(trainer: Any, engine: Any) -> None:
    """Refuses those that Shoal cannot honour."""
    if engine.weight_sync_backend != "nccl":
        raise Error(
            f"{ENGINE}.weight_sync_backend={engine.weight_sync_backend} asks for another transport than "
            "Shoal. Leave it at its default."
        )
    if getattr(engine, "fp8_weight_sync_mode", None) is not None:
        raise Error(
            f"Shoal does not send SkyRL's FP8 format. Unset {ENGINE}.fp8_weight_sync_mode; "
            f"{ENGINE}.engine_init_kwargs.quantization=fp8 has vLLM quantize what it receives."
        )
    drafts = {"speculative_config": getattr(engine, "speculative_config", None)}
    for name in "engine_init_kwargs", "prefill_init_kwargs", "decode_init_kwargs":
        drafts[f"{name}.speculative_config"] = (getattr(engine, name, None) or {}).get("speculative_config")
    for name, config in drafts.items():
        if has_draft_model(config):
            raise Error(f"Shoal does not update a draft model. Unset trainer.mtp and {ENGINE}.{name}.")
    if getattr(trainer.policy.model.lora, "sync_mode", "disk") != "disk":
        raise Error(
            "With Shoal, SkyRL sends an adapter through a file. Set trainer.policy.model.lora.sync_mode=disk."
        )


def add_extension(engine: Any) -> None:
    """An extension of the user's stays, and has to inherit Shoal's."""
    engine.engine_init_kwargs.setdefault("worker_extension_cls", EXTENSION)
