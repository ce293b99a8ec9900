"""Continuous batching for any causal model of transformers."""

from shoal.rollouts._samplers.transformers.actor import TransformersSampler

__all__ = ["TransformersSampler"]
