"""From logits to tokens."""

from collections import defaultdict

import torch
from torch import Tensor

from shoal.integrations.transformers import nucleus_floor
from shoal.rollouts._samplers.transformers.sequences import Sequence

_LOGITS_AT_ONCE = 2**17  # on a CPU, so that temporaries stay in its cache and need no fresh pages


def draw_for(sequences: list[Sequence], logits: Tensor) -> None:
    """Adds a token to each, at its own temperature and top-p."""
    rows_by_settings = defaultdict(list)
    for row, one in enumerate(sequences):
        rows_by_settings[one.request.temperature, one.request.top_p].append(row)
    for settings, rows in rows_by_settings.items():
        alike = [sequences[row] for row in rows]
        draws = [one.draws[len(one.tokens)] if one.draws else None for one in alike]
        drawn = draw(logits if len(rows) == len(logits) else logits[rows], draws, *settings)
        for one, token, log_prob in zip(alike, *drawn, strict=True):
            one.tokens.append(token)
            one.log_probs.append(log_prob)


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
