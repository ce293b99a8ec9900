"""What a model's files say about its sequences."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import transformers


def stop_tokens(model: str | os.PathLike[str], tokenizer: Any = None) -> list[int]:
    """Those that end a turn, by the tokenizer and the generation config of a folder or a hub's model."""
    try:
        settings = transformers.GenerationConfig.from_pretrained(model)
    except OSError:
        settings = transformers.GenerationConfig.from_pretrained(model, "config.json")
    if tokenizer is None:
        with contextlib.suppress(OSError, ValueError):  # a model that is only given tokens needs none
            tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    configured = settings.eos_token_id
    stops = configured if isinstance(configured, list) else [configured]
    if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids):  # or else it is made up
        stops = [tokenizer.eos_token_id, *stops]
    return [token for token in dict.fromkeys(stops) if token is not None]


def context_limit(config: Any) -> tuple[int, str] | None:
    """The most tokens in a prompt with its completion, and words for why, to follow the model's name."""
    return min(_limits(config.get_text_config()), default=None)


def _limits(config: Any) -> Iterator[tuple[int, str]]:
    if positions := getattr(config, "max_position_embeddings", None):
        yield positions, "takes"
    # Past these, a token's probability depends on what else is in its batch, so the roles would disagree.
    rope = getattr(config, "rope_parameters", None) or {}
    for one in rope, *rope.values():  # it may be by kind of layer
        if isinstance(one, dict) and one.get("rope_type") == "longrope":
            yield one["original_max_position_embeddings"], "takes before longrope rescales a whole batch"
    if getattr(config, "attn_temperature_tuning", False):
        yield config.floor_scale, "takes before padding changes its attention's temperature"
