"""The loss of the GRPO family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.recipes.grpo._training.variants import Variant

_LARGEST_CORRECTION = 2.0


@dataclass(frozen=True)
class LogProbs:
    """Of the sampled tokens, each [sequence, position]."""

    new: Tensor  # under the weights being trained
    old: Tensor  # under those that this step began with
    sampled: Tensor  # as the sampler saw them: its weights may be older, and its arithmetic another
    reference: Tensor | None = None
    teacher: Tensor | None = None


@dataclass(frozen=True)
class TokenLosses:
    """Each [sequence, position], and 0 past a sequence's length."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor
    drift: Tensor  # how far the sampler's log-probability is from the trainer's


def token_losses(
    log_probs: LogProbs, advantages: Tensor, lengths: Tensor, variant: Variant, kl_weight: float
) -> TokenLosses:
    """`advantages` and `lengths` are [sequence]."""
    real = torch.arange(log_probs.new.shape[1], device=lengths.device) < lengths[:, None]

    def log_ratio(top: Tensor, bottom: Tensor) -> Tensor:
        return torch.where(real, top - bottom, 0.0)

    moved = log_ratio(log_probs.new, log_probs.old)
    if variant.ratio_per_sequence:
        moved = moved.sum(dim=1, keepdim=True) / lengths[:, None]
    advantage, new = advantages[:, None], torch.where(real, log_probs.new, 0.0)
    if variant.teacher_weight:  # the policy gradient of the divergence from the teacher at each position
        assert log_probs.teacher is not None
        advantage = advantage + variant.teacher_weight * log_ratio(log_probs.teacher, log_probs.old)
        moved = moved.detach() + (new - new.detach())  # under GSPO too, each token follows its own advantage
    ratio = moved.exp()
    clamped = ratio.clamp(1 - variant.clip_low, 1 + variant.clip_high)
    free, bounded = ratio * advantage, clamped * advantage
    gain = clamped.detach() * advantage * new if variant.clips_weights else torch.minimum(free, bounded)
    drift = log_ratio(log_probs.old, log_probs.sampled)
    correction = drift.exp().clamp(max=_LARGEST_CORRECTION)
    loss = -correction * gain * real

    kl = torch.zeros_like(loss)
    if kl_weight:
        assert log_probs.reference is not None
        gap = log_ratio(log_probs.reference, log_probs.new)
        kl = gap.exp() - gap - 1
    return TokenLosses(loss + kl_weight * kl, kl, (bounded < free) & real, drift.abs())
