"""Finds out whether the paged cache can serve a model, by watching a pass over one token."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from shoal.rollouts._samplers.transformers.attention import forward
from shoal.rollouts._samplers.transformers.pages import Layer

# Any other argument, such as a soft cap, sinks or a bias, changes what attention computes.
_HARMLESS = {
    "dropout",
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_router_logits",
    "return_dict",
}


@torch.inference_mode()
def page_bytes(model: Any) -> int | None:
    """The size of a page in all layers, or None unless tokens meet in plain causal attention alone."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        not model.is_backend_compatible()
        or kinds - {"full_attention", "sliding_attention"}
        or getattr(config, "attn_temperature_tuning", False)  # goes by places in the row, not by positions
    ):
        return None
    layers = transformers.DynamicCache(config=model.config).layers
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        return None

    sizes, windows = [], []
    arguments: set[str] = set()

    def watch(
        query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, **others: Any
    ) -> Tensor:
        sizes.append(sum(held.nbytes for held in Layer.like(key[0], value[0], pages=1)))
        windows.append(window)
        arguments.update(name for name, given in others.items() if given is not None)
        return query.new_zeros(1, 1, query.shape[1], value.shape[-1])

    zero = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    try:
        forward(model, watch, zero, zero, keep=1)
    except (TypeError, AttributeError):  # its layers do not pass keywords on, or need a mask
        return None
    # Some models have their window only in the mask, which is not made for this attention.
    expected = [getattr(layer, "sliding_window", None) for layer in layers]
    return sum(sizes) if windows == expected and arguments <= _HARMLESS else None
