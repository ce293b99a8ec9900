"""What a sampler and a trainer of one transformers model must agree on, and the memory that they share."""

from ._memory import free_memory, limit_kernel_caches
from ._model import context_limit, stop_tokens
from ._nucleus import nucleus_floor

__all__ = ["context_limit", "free_memory", "limit_kernel_caches", "nucleus_floor", "stop_tokens"]
