"""AdamW, with clipping and a schedule."""

import math
from typing import Any

import torch
from torch import Tensor

import shoal
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.parallel import whole

_MAX_GRADIENT_NORM = 1.0


def learning_rate(step: int, options: Options) -> float:
    """For steps from 1. It has no state, so a resumed run follows its present options. It is never 0."""
    if step <= options.warmup:
        return options.lr * step / options.warmup
    done = (step - 1 - options.warmup) / max(options.steps - options.warmup, step - options.warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * shares[options.schedule]


class Optimizer:
    def __init__(self, weights: dict[str, Tensor], options: Options, device: torch.device) -> None:
        self._weights = weights
        matrices, rest = (
            [one for one in weights.values() if (one.ndim > 1) == wide] for wide in (True, False)
        )
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": options.weight_decay},
            {"params": rest, "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, options.lr, (0.9, 0.99), fused=True)
        for weight in weights.values():  # now, so that a checkpoint has somewhere to load into
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[weight] = {"step": torch.zeros((), device=device), **moments}

    def step(self, rate: float) -> float:
        """Returns the gradient's norm before clipping."""
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = float(whole(torch.nn.utils.get_total_norm(gradients)))
        if not math.isfinite(norm):
            raise shoal.Error(f"the gradient's norm is {norm}. Try a lower --lr")
        if norm > _MAX_GRADIENT_NORM:
            torch._foreach_mul_(gradients, _MAX_GRADIENT_NORM / norm)
        for group in self.adam.param_groups:
            group["lr"] = rate
        self.adam.step()
        return norm

    def state(self) -> dict[str, Any]:
        return {name: self.adam.state[weight] for name, weight in self._weights.items()}
