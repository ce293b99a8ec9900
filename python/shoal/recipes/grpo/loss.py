"""GRPO's advantages and loss."""

import torch
from torch import Tensor

CLIP = 0.2
_EPSILON = 1e-4


def group_advantages(rewards: Tensor) -> Tensor:
    """Each reward against the others for its prompt. Both are [prompt, completion]."""
    centred = rewards - rewards.mean(dim=1, keepdim=True)
    # Spelt out because `Tensor.std` warns on a rank that has no rows.
    sample_std = (centred.square().sum(dim=1, keepdim=True) / (rewards.shape[1] - 1)).sqrt()
    return centred / (sample_std + _EPSILON)


def completion_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, lengths: Tensor
) -> Tensor:
    """The clipped objective, negated and averaged over each completion's tokens.

    Log-probabilities are [completion, position]; the rest, and the result, are [completion].
    """
    real = torch.arange(log_probs.shape[1]) < lengths[:, None]
    ratio = torch.where(real, log_probs - old_log_probs, 0.0).exp()
    advantage = advantages[:, None]
    objective = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -(objective * real).sum(dim=1) / lengths
