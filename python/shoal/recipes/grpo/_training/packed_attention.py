"""Attention over one row of prompts and completions, in which a completion sees its prompt and itself."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from shoal.recipes.grpo._training.block_attention import Blocks, attend_in_blocks

# In these, tokens meet only in transformers' attention interface, which is told of any window, and their
# places come only from `position_ids`. Nothing in a config says so, so each is tested.
FAMILIES = frozenset(
    {
        *("cohere", "gemma", "gemma3_text", "glm4", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
        *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
    }
)
_NAME = "shoal_packed"
_WIDEST_FLASH_HEAD = 256


def use_packed_attention(model: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model now takes `packing`. If not, it is left as it was."""
    config = model.config
    if config.model_type not in FAMILIES or getattr(config, "attn_logit_softcapping", None):
        return False
    if device.type == "cuda":  # what the flash kernel needs
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        fits = width % 8 == 0 and width <= _WIDEST_FLASH_HEAD
        if not (fits and dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 0)):
            return False
    transformers.AttentionInterface.register(_NAME, _attention)  # with no mask function, so none is made
    model.set_attn_implementation(_NAME)
    return True


class Packing:
    """The row is made of segments. Each sees its own past, and a range of the row that comes before it."""

    def __init__(self, lengths: Sequence[int], contexts: Sequence[range], device: torch.device) -> None:
        self.queries = list(lengths)
        self.keys = [len(context) + length for context, length in zip(contexts, lengths, strict=True)]
        starts = [0, *itertools.accumulate(lengths)]
        seen = [
            np.arange(*bounds)
            for context, own in zip(contexts, itertools.pairwise(starts), strict=True)
            for bounds in ((context.start, context.stop), own)
        ]
        self.seen = torch.from_numpy(np.concatenate(seen)).to(device)  # each segment's keys, in turn
        bounds = [starts, [0, *itertools.accumulate(self.keys)]]
        self.query_bounds, self.key_bounds = (
            torch.tensor(one, dtype=torch.int32, device=device) for one in bounds
        )
        self.blocks: dict[int | None, Blocks] = {}  # by window, for all layers to share


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, head, token, feature] to [1, token, head, feature]."""
    query, key, value = (one.squeeze(0).transpose(0, 1) for one in (query, key, value))
    key, value = key.index_select(0, packing.seen), value.index_select(0, packing.seen)
    attend = _in_blocks if query.is_cpu else _in_one_kernel
    return attend(query, key, value, packing, scaling, sliding_window)[None], None


def _in_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, window: int | None
) -> Tensor:
    """Flash attention aligns a segment's last query with its last key."""
    from torch.nn.attention.varlen import varlen_attn

    sizes = packing.query_bounds, packing.key_bounds, max(packing.queries), max(packing.keys)
    reach = (window - 1 if window else -1, 0)
    return varlen_attn(
        query.contiguous(), key, value, *sizes, scale=scale, window_size=reach, enable_gqa=True
    )  # type: ignore[return-value]


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, window: int | None
) -> Tensor:
    if window not in packing.blocks:
        packing.blocks[window] = Blocks(packing.queries, packing.keys, window, query.dtype)
    return attend_in_blocks(query, key, value, packing.blocks[window], scale)
