"""Continuous batching for any causal model of transformers."""

from shoal.recipes.grpo._sampling.engine.agreement import disagreement
from shoal.recipes.grpo._sampling.engine.requests import Completion, Request
from shoal.recipes.grpo._sampling.engine.scheduler import Engine

__all__ = ["Completion", "Engine", "Request", "disagreement"]
