"""A pool member that forwards to `vllm serve`."""

from .sampler import ServerSampler

__all__ = ["ServerSampler"]
