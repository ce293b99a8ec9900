"""Data-parallel Adam on flat buffers.

The networks are so small that the cost is in the number of operations, not their size. So a step is one
all-reduce and a few kernels, however many tensors there are.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

_BETAS = 0.9, 0.999
_EPSILON = 1e-8
_TINY = 1e-36  # stands in for 0, whose square root takes MKL twenty times as long


def flatten(*networks: nn.Module) -> Tensor:
    """Moves the networks' parameters into one buffer, and returns it."""
    parameters = [parameter for network in networks for parameter in network.parameters()]
    flat = nn.utils.parameters_to_vector(parameters).detach()
    for parameter, piece in zip(parameters, torch.split(flat, [p.numel() for p in parameters]), strict=True):
        parameter.data = piece.view_as(parameter)
    return flat


class Adam:
    def __init__(self, *networks: nn.Module, share: float) -> None:
        """`share` is this learner's part of each batch. Below 1, the default process group has the rest."""
        self._share = share
        self._parameters = [parameter for network in networks for parameter in network.parameters()]
        self._sizes = [sum(p.numel() for p in network.parameters()) for network in networks]
        self._weights = flatten(*networks)
        self._gradient, self._mean, self._square = (torch.zeros_like(self._weights) for _ in range(3))
        self.weights = torch.split(self._weights, self._sizes)  # of each network

    def descend(self, loss: Tensor, step: int, *rates: float) -> None:
        """Step number `step`, counted from 1, with one rate for each network."""
        gradient = self._gradient
        pieces = torch.autograd.grad(loss * self._share, self._parameters)
        torch.cat([piece.flatten() for piece in pieces], out=gradient)
        if self._share < 1:
            dist.all_reduce(gradient)

        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.lerp_(gradient.square_(), 1 - _BETAS[1])
        mean_bias, root_bias = 1 - _BETAS[0] ** step, math.sqrt(1 - _BETAS[1] ** step)
        root = torch.clamp(self._square, min=_TINY, out=gradient).sqrt_().add_(_EPSILON * root_bias)
        means, roots = torch.split(self._mean, self._sizes), torch.split(root, self._sizes)
        for weights, mean, scale, rate in zip(self.weights, means, roots, rates, strict=True):
            weights.addcdiv_(mean, scale, value=-rate * root_bias / mean_bias)

    def state(self, name: str) -> dict[str, Tensor]:
        """The buffers themselves, to read or to fill."""
        return {f"{name}.weights": self._weights, f"{name}.mean": self._mean, f"{name}.square": self._square}
