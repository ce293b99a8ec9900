"""The loss of the GRPO family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.recipes.grpo._variants import Variant

_LARGEST_CORRECTION = 2.0


@dataclass(frozen=True)
class LogProbs:
    """Of the sampled tokens, each [completion, position]."""

    new: Tensor  # under the weights being trained
    old: Tensor  # under those that this step began with
    sampled: Tensor  # as the sampler saw them: its weights may be older, and its arithmetic another
    reference: Tensor


@dataclass(frozen=True)
class TokenLosses:
    """Each [completion, position], and 0 past a completion's length."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor
    drift: Tensor  # how far the sampler's log-probability is from the trainer's


def token_losses(
    log_probs: LogProbs, advantages: Tensor, lengths: Tensor, variant: Variant, kl_weight: float
) -> TokenLosses:
    """`advantages` and `lengths` are [completion]."""
    real = torch.arange(log_probs.new.shape[1], device=lengths.device) < lengths[:, None]

    def log_ratio(top: Tensor, bottom: Tensor) -> Tensor:
        return torch.where(real, top - bottom, 0.0)

    moved = log_ratio(log_probs.new, log_probs.old)
    if variant.ratio_per_sequence:
        moved = moved.sum(dim=1, keepdim=True) / lengths[:, None]
    ratio, advantage = moved.exp(), advantages[:, None]
    free = ratio * advantage
    bounded = ratio.clamp(1 - variant.clip_low, 1 + variant.clip_high) * advantage
    drift = log_ratio(log_probs.old, log_probs.sampled)
    correction = drift.exp().clamp(max=_LARGEST_CORRECTION)
    loss = -correction * torch.minimum(free, bounded) * real

    kl = torch.zeros_like(loss)
    if kl_weight:
        gap = log_ratio(log_probs.reference, log_probs.new)
        kl = gap.exp() - gap - 1
    return TokenLosses(loss + kl_weight * kl, kl, (bounded < free) & real, drift.abs())
