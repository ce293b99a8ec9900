"""From logits to tokens."""

import torch
from torch import Tensor

from shoal.recipes.grpo._nucleus import nucleus_floor


def draw(
    logits: Tensor, draws: list[float | None], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Each row's token and its log-probability, from a number in [0, 1), or the likeliest for None."""
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    probs = scaled.softmax(dim=1)
    if top_p < 1:
        probs *= scaled >= nucleus_floor(scaled, top_p)
    cumulative = probs.cumsum(dim=1)
    totals = cumulative[:, -1:]
    shares = torch.tensor([share or 0.0 for share in draws], device=logits.device)
    chosen = torch.searchsorted(cumulative, shares[:, None] * totals, right=True)
    chosen.clamp_(max=logits.shape[1] - 1)
    # Rounding in the sums can land on a token that has no probability.
    greedy = probs.gather(1, chosen) == 0
    if None in draws:
        greedy |= torch.tensor([share is None for share in draws], device=logits.device)[:, None]
    if greedy.any():
        chosen = torch.where(greedy, scaled.argmax(dim=1, keepdim=True), chosen)
    log_probs = (probs.gather(1, chosen) / totals).log()
    return chosen.flatten().tolist(), log_probs.flatten().tolist()
