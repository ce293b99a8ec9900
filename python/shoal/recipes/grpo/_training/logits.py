"""Log-probabilities and entropy from a linear head, in memory that does not grow with tokens x vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal.integrations.transformers import nucleus_floor

_CHUNK = 2**25  # logits made at once
_CACHED = 2**20  # of them, those that a CPU works on at once
_KEPT_BYTES = 2**28  # logits that take no more are kept for the backward pass, and not made again
_FEWEST_COLUMNS = 256  # that keep a matrix product fast
_ROUNDING = 1e-4  # a logit that is made again must not fall out of its nucleus


@dataclass(frozen=True)
class Distribution:
    """The softmax of `scale` times the head's outputs, softly capped at `cap`, and cut to `top_p`."""

    scale: float = 1.0
    cap: float | None = None
    top_p: float = 1.0

    def logits(self, outputs: Tensor) -> Tensor:
        """A new tensor, in float32."""
        logits = outputs.to(torch.float32, copy=True)
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def chunked_log_probs(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None, tokens: Tensor, distribution: Distribution
) -> tuple[Tensor, Tensor]:
    """For [row, feature] inputs of a head, each row's token's log-probability, and the entropy before top-p.

    A row's own token is always in its nucleus. With no `weight`, `hidden` is the head's outputs already.
    """
    return _LogProbs.apply(hidden, weight, bias, tokens[:, None], distribution, torch.is_grad_enabled())  # type: ignore[no-untyped-call,no-any-return]


class _LogProbs(torch.autograd.Function):
    """Forward by rows, as a softmax needs. Backward by columns, so the weight's gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        tokens: Tensor,
        distribution: Distribution,
        learns: bool,
    ) -> tuple[Tensor, Tensor]:
        vocabulary = hidden.shape[1] if weight is None else len(weight)
        kept = hidden if weight is None else None
        if learns and weight is not None and len(hidden) * vocabulary * hidden.itemsize <= _KEPT_BYTES:
            kept = torch.nn.functional.linear(hidden, weight, bias)
        rows = max(1, _CHUNK // vocabulary)
        at_once = max(1, _CACHED // vocabulary) if hidden.is_cpu else rows
        figures = hidden.new_empty(len(hidden), 4, dtype=torch.float32)
        for chunk in _slices(len(hidden), rows):
            outputs = _outputs(hidden, weight, bias, kept, chunk, slice(None))
            for part in _slices(len(outputs), at_once):
                logits = distribution.logits(outputs[part])
                figures[chunk][part] = _row_figures(logits, tokens[chunk][part], distribution.top_p)
                del logits
            del outputs  # before the next are made
        ctx.distribution, ctx.vocabulary = distribution, vocabulary
        ctx.save_for_backward(hidden, weight, bias, kept, tokens, figures)
        log_probs, entropy = figures[:, 0].clone(), figures[:, 1].clone()
        ctx.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, kept, tokens, figures = ctx.saved_tensors
        log_probs, _, normaliser, floor = figures.split(1, dim=1)
        distribution: Distribution = ctx.distribution
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor, own, floor = -distribution.scale * gradients[0][:, None], log_probs.expm1(), floor - _ROUNDING

        width = max(_FEWEST_COLUMNS, (2 * _CACHED if hidden.is_cpu else _CHUNK // 2) // len(hidden))
        for columns in _slices(ctx.vocabulary, width):
            logits = distribution.logits(_outputs(hidden, weight, bias, kept, slice(None), columns))
            slope = (logits / distribution.cap).square_().neg_().add_(1) if distribution.cap else None
            if distribution.top_p < 1:
                logits.masked_fill_(logits < floor, -torch.inf)
            excess = logits.sub_(normaliser).exp_()  # each probability, less 1 for the row's own token
            place = (tokens - columns.start).clamp_(0, excess.shape[1] - 1)
            is_own = place == tokens - columns.start
            excess.scatter_(1, place, torch.where(is_own, own, excess.gather(1, place)))
            of_outputs = (excess if slope is None else excess.mul_(slope)).mul_(factor).to(hidden.dtype)
            if weight is None:
                of_hidden[:, columns] = of_outputs
            else:
                of_hidden += of_outputs @ weight[columns]
            if of_weight is not None:
                torch.mm(of_outputs.T, hidden, out=of_weight[columns])
            if of_bias is not None:
                of_bias[columns] = of_outputs.sum(dim=0)
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None, None


def _outputs(
    hidden: Tensor, weight: Any, bias: Tensor | None, kept: Tensor | None, rows: slice, columns: slice
) -> Tensor:
    if kept is not None:
        return kept[rows, columns]
    return torch.nn.functional.linear(hidden[rows], weight[columns], None if bias is None else bias[columns])


def _row_figures(logits: Tensor, tokens: Tensor, top_p: float) -> Tensor:
    """Columns of the log-probability, the entropy, the log of the normaliser and the nucleus's floor."""
    own, top = logits.gather(1, tokens), logits.amax(dim=1, keepdim=True)
    floor = nucleus_floor(logits, top_p) if top_p < 1 else torch.full_like(top, -torch.inf)
    outside = (logits < floor).scatter_(1, tokens, False) if top_p < 1 else None
    odds = logits.sub_(top).exp()
    total = odds.sum(dim=1, keepdim=True)
    entropy = total.log() - logits.mul_(odds).nansum(dim=1, keepdim=True) / total  # a logit may be -inf
    if outside is not None:
        total = odds.masked_fill_(outside, 0).sum(dim=1, keepdim=True)
    normaliser = top + total.log()
    return torch.cat([own - normaliser, entropy, normaliser, floor], dim=1)


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]
