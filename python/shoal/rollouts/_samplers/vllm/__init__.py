"""vLLM's engine in the actor's own process."""

from .sampler import VllmSampler

__all__ = ["VllmSampler"]
