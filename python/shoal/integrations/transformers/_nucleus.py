"""Top-p: the likeliest tokens that together hold a share of the probability."""

import torch
from torch import Tensor

_FIRST_CANDIDATES = 64
_GROWTH = 16


def nucleus_floor(logits: Tensor, top_p: float) -> Tensor:
    """For float32 [row, token] logits at their temperature, the lowest that each row keeps, as a column.

    The nucleus is `logits >= floor`, so tokens that tie are all kept, in whatever order they come.
    """
    return _floor(logits, logits.logsumexp(dim=1, keepdim=True), top_p, _FIRST_CANDIDATES)


def _floor(logits: Tensor, normaliser: Tensor, top_p: float, candidates: int) -> Tensor:
    candidates = min(candidates, logits.shape[1])
    best = logits.topk(candidates, dim=1).values
    short = ((best - normaliser).exp_().cumsum_(dim=1) < top_p).sum(dim=1, keepdim=True)
    floor = best.gather(1, short.clamp(max=candidates - 1))
    if candidates < logits.shape[1]:
        flat = torch.nonzero(short[:, 0] == candidates)[:, 0]  # rows that need more candidates
        if len(flat):
            floor[flat] = _floor(logits[flat], normaliser[flat], top_p, candidates * _GROWTH)
    return floor
