"""One update of Implicit Q-Learning (arXiv 2110.06169), and one of behaviour cloning."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.recipes.offline._losses import policy_loss, q_loss, value_loss
from shoal.recipes.offline._networks import TwinQ, Value, policy_network
from shoal.recipes.offline._optimizer import Adam, flatten
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._spaces import Spaces


class Batch(NamedTuple):
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    terminals: Tensor  # false at a time-out


class IQL:
    def __init__(self, spaces: Spaces, options: Options, device: torch.device, share: float) -> None:
        self.options = options
        self.policy = policy_network(spaces, options._hidden).to(device)
        self.q = TwinQ(spaces, options._hidden).to(device)
        self.value = Value(spaces, options._hidden).to(device)
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self._target_weights = flatten(self.target_q)
        self._value_adam = Adam(self.value, share=share)
        # Neither's loss depends on the other's weights, so their gradients cross in one all-reduce.
        self._policy_q_adam = Adam(self.policy, self.q, share=share)

    def update(self, batch: Batch, step: int) -> dict[str, Tensor]:
        options = self.options
        observations, actions, rewards, next_observations, terminals = batch

        target_q = self.target_q(observations, actions).amin(1)
        for_value = value_loss(target_q - self.value(observations), options.expectile)
        self._value_adam.descend(for_value, step, options.lr)

        with torch.no_grad():  # the policy and the Qs use the new V
            values, next_values = self.value(torch.cat([observations, next_observations])).chunk(2)
        for_policy = policy_loss(self.policy.log_prob(observations, actions), target_q - values, options.beta)
        for_q = q_loss(self.q(observations, actions), rewards, terminals, next_values, options.discount)
        self._policy_q_adam.descend(for_policy + for_q, step, _policy_rate(options, step), options.lr)

        _, q_weights = self._policy_q_adam.weights
        self._target_weights.lerp_(q_weights, options.target_rate)
        return {"value_loss": for_value, "q_loss": for_q, "policy_loss": for_policy, "value": values.mean()}

    def state(self) -> dict[str, Tensor]:
        learned = self._value_adam.state("value") | self._policy_q_adam.state("policy_q")
        return learned | {"target_q.weights": self._target_weights}


class BC:
    def __init__(self, spaces: Spaces, options: Options, device: torch.device, share: float) -> None:
        self.options = options
        self.policy = policy_network(spaces, options._hidden).to(device)
        self._adam = Adam(self.policy, share=share)

    def update(self, batch: Batch, step: int) -> dict[str, Tensor]:
        loss = -self.policy.log_prob(batch.observations, batch.actions).mean()
        self._adam.descend(loss, step, _policy_rate(self.options, step))
        return {"policy_loss": loss}

    def state(self) -> dict[str, Tensor]:
        return self._adam.state("policy")


def _policy_rate(options: Options, step: int) -> float:
    """Falls along a cosine, from `lr` at the first step to 0 after the last."""
    return options.lr * (1 + math.cos(math.pi * (step - 1) / options.steps)) / 2
