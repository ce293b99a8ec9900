"""Continuous batching for any causal model of transformers."""

from shoal.recipes.grpo._engine.agreement import disagreement
from shoal.recipes.grpo._engine.requests import Completion, Request
from shoal.recipes.grpo._engine.scheduler import Engine

__all__ = ["Completion", "Engine", "Request", "disagreement"]
