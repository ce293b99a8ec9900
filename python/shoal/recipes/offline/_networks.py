"""The policies, the twin Q-functions and the value function, as IQL's authors have them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shoal.recipes.offline._perceptron import Perceptron
from shoal.recipes.offline._spaces import Spaces

_LOG_STD_RANGE = -5.0, 2.0


class Gaussian(nn.Module):
    """Only the mean goes through tanh, and the spread is the same in every state."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self.layers = Perceptron(spaces.observation_size, hidden, spaces.action_size)
        self.log_std = nn.Parameter(torch.zeros(spaces.action_size))

    def likeliest(self, observations: Tensor) -> Tensor:
        return torch.tanh(self.layers(observations))

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor:
        log_std = self.log_std.clamp(*_LOG_STD_RANGE)
        distance = (actions - self.likeliest(observations)) / log_std.exp()
        return -(distance.square() / 2 + (log_std + math.log(2 * math.pi) / 2)).sum(-1)


class Categorical(nn.Module):
    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self.layers = Perceptron(spaces.observation_size, hidden, spaces.action_size)

    def likeliest(self, observations: Tensor) -> Tensor:
        return torch.argmax(self.layers(observations), -1)

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor:
        return -nn.functional.cross_entropy(self.layers(observations), actions, reduction="none")


def policy_network(spaces: Spaces, hidden: Sequence[int]) -> Gaussian | Categorical:
    return Categorical(spaces, hidden) if spaces.discrete else Gaussian(spaces, hidden)


class TwinQ(nn.Module):
    """A continuous action is an input. A discrete one picks among the outputs."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self._discrete = spaces.discrete
        inputs = spaces.observation_size + (0 if spaces.discrete else spaces.action_size)
        outputs = spaces.action_size if spaces.discrete else 1
        self.twins = nn.ModuleList(Perceptron(inputs, hidden, outputs) for _ in range(2))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """One column for each twin."""
        if self._discrete:
            return torch.cat([twin(observations).gather(1, actions[:, None]) for twin in self.twins], 1)
        pairs = torch.cat([observations, actions], 1)
        return torch.cat([twin(pairs) for twin in self.twins], 1)


class Value(nn.Module):
    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self.layers = Perceptron(spaces.observation_size, hidden, 1)

    def forward(self, observations: Tensor) -> Tensor:
        return torch.squeeze(self.layers(observations), 1)
