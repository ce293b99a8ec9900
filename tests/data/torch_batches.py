"""Classes that need torch, for workers to import."""

import torch
from tensordict import tensorclass


class Tagged(torch.Tensor):
    pass


class Adapter(torch.nn.Parameter):
    def __new__(cls, rank):
        return super().__new__(cls, torch.ones(rank, 2))


@tensorclass
class Step:
    reward: torch.Tensor
    task: str
    advantage: torch.Tensor | None = None
