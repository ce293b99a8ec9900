"""The losses of Implicit Q-Learning (arXiv 2110.06169), each a mean over the batch."""

import torch
from torch import Tensor

_MAX_WEIGHT = 100.0


def value_loss(advantages: Tensor, expectile: float) -> Tensor:
    """Expectile regression: V moves towards the better of the data's actions."""
    return (torch.where(advantages < 0, 1 - expectile, expectile) * advantages.square()).mean()


def q_loss(q: Tensor, rewards: Tensor, terminals: Tensor, next_values: Tensor, discount: float) -> Tensor:
    """Summed over the twins, which are the columns of `q`."""
    targets = rewards + discount * ~terminals * next_values
    return (targets[:, None] - q).square().sum(1).mean()


def policy_loss(log_probs: Tensor, advantages: Tensor, beta: float) -> Tensor:
    """Behaviour cloning, weighted towards the actions that beat V."""
    return -(torch.exp(beta * advantages).clamp(max=_MAX_WEIGHT) * log_probs).mean()
