"""From logits to tokens."""

import torch
from torch import Tensor

from shoal.integrations.transformers import nucleus_floor

_LOGITS_AT_ONCE = 2**17  # on a CPU, so that temporaries stay in its cache and need no fresh pages


def draw(
    logits: Tensor, draws: list[float | None], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Each row's token and its log-probability, from a number in [0, 1), or the likeliest for None."""
    rows = max(1, _LOGITS_AT_ONCE // logits.shape[1]) if logits.is_cpu else len(logits)
    shares = torch.tensor([[torch.nan if one is None else one] for one in draws], device=logits.device)
    pairs = zip(torch.split(logits, rows), torch.split(shares, rows), strict=True)
    chosen, probs = zip(*(_draw(*pair, temperature, top_p) for pair in pairs), strict=True)
    return torch.cat(chosen).flatten().tolist(), torch.cat(probs).log().flatten().tolist()


def _draw(logits: Tensor, shares: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    probs = scaled.softmax(dim=1)
    if top_p < 1:
        probs *= scaled >= nucleus_floor(scaled, top_p)
    cumulative = probs.cumsum(dim=1)
    totals = cumulative[:, -1:]
    chosen = torch.searchsorted(cumulative, shares * totals, right=True).clamp_(max=logits.shape[1] - 1)
    # Rounding in the sums can land on a token that has no probability.
    greedy = shares.isnan() | (probs.gather(1, chosen) == 0)
    if greedy.any():
        chosen = torch.where(greedy, scaled.argmax(dim=1, keepdim=True), chosen)
    return chosen, probs.gather(1, chosen) / totals
