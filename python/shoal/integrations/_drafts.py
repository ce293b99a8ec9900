"""Which of vLLM's ways to decode speculatively have weights of their own, that a push would leave stale."""

from collections.abc import Mapping
from typing import Any

_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")


def has_draft_model(speculative_config: Mapping[str, Any] | None) -> bool:
    if not speculative_config:
        return False
    return speculative_config.get("method") not in _WITHOUT_WEIGHTS
