"""The LoRA adapter that an engine starts with, and that pushes write into."""

import os
import typing
from typing import Any

import torch


def adapted(base: Any, adapter: Any, device: str) -> Any:
    """The base stays on the meta device. `adapter` is a `peft.LoraConfig`, or the folder of a saved one."""
    import peft

    folder = os.fspath(adapter) if isinstance(adapter, str | os.PathLike) else None
    config = peft.PeftConfig.from_pretrained(folder) if folder else adapter
    config.inference_mode = False
    model = peft.get_peft_model(base, config)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.requires_grad:  # new adapters add nothing to their base, and neither do zeros
                setattr(module, name, torch.nn.Parameter(torch.zeros_like(weight, device=device)))
    if folder:
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder, device="cpu"))
    return model


def lora_settings(model: Any) -> dict[str, Any]:
    from vllm.config.lora import MaxLoRARanks

    config = model.active_peft_config
    rank = max([config.r, *config.rank_pattern.values()])
    room = min((one for one in typing.get_args(MaxLoRARanks) if one >= rank), default=rank)
    return {"enable_lora": True, "max_lora_rank": room}
