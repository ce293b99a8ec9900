"""How much memory there is, and how much a forward pass keeps for its backward pass."""

from typing import Any

import torch

from shoal.integrations.transformers import free_memory

_SHARE = 0.5  # of free memory; the rest is for temporaries, fragments and the other roles
_KEPT_PER_FEATURE = 1.5  # values kept for each input and output of a block's matrices
_UNFUSED = 4  # times as many, to allow for recurrences and attention in plain torch


def room(device: torch.device) -> int:
    """The bytes that this worker's activations may take now."""
    return int(_SHARE * free_memory(device))


def blocks_of(model: Any) -> list[torch.nn.Module]:
    """The layers that are sharded, and recomputed, one at a time."""
    return [block for block in model.modules() if type(block).__name__ in (model._no_split_modules or ())]


def bytes_per_token(model: Any, dtype: torch.dtype, *, packed: bool) -> int:
    """An estimate, on the high side, of the activations of all layers."""
    experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    total = 0
    for layer in model.modules():
        for weight in () if layer in ends else layer.parameters(recurse=False):
            if weight.ndim > 1:
                size = dtype.itemsize * (experts if weight.ndim > 2 else 1)
                total += sum(weight.shape[-2:]) * size
    return int(total * _KEPT_PER_FEATURE * (1 if packed else _UNFUSED))
