"""Causal attention on a CPU, a block of queries at a time. In bfloat16, torch's own kernel is far slower."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_BLOCK = 128


class Blocks:
    """Covers consecutive segments of queries, each of which are the last of their own run of keys."""

    def __init__(
        self, queries: Sequence[int], keys: Sequence[int], window: int | None, dtype: torch.dtype
    ) -> None:
        self._segments, self._window = list(zip(queries, keys, strict=True)), window
        rows, columns = min(_BLOCK, max(queries)), max(keys)
        visible = torch.ones(rows, columns, dtype=torch.bool).tril_(columns - rows)
        if window:
            visible.triu_(columns - rows - window + 1)
        self._mask = torch.zeros(rows, columns, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Queries, their keys and their mask. All masks are corners of one, so memory stays linear."""
        row = first_key = 0
        for queries, keys in self._segments:
            for done in range(0, queries, _BLOCK):
                count, own = min(_BLOCK, queries - done), first_key + keys - queries + done
                start = max(first_key, own - self._window + 1) if self._window else first_key
                mask = self._mask[-count:, None, start - own - count :]
                yield slice(row, row := row + count), slice(start, own + count), mask
            first_key += keys


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scale: float) -> Tensor:
    """All are [token, head, feature]. Query heads that share a key head go through one product."""
    query = torch.unflatten(query, 1, (key.shape[1], -1))
    heads_first = (one.transpose(0, 1).contiguous() for one in (query, key, value))
    output: Tensor = _Attention.apply(*heads_first, blocks, scale)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1).flatten(1, 2)


class _Attention(torch.autograd.Function):
    """Keeps no scores: the backward pass makes them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scale: float) -> Tensor:
        output, peaks = torch.empty_like(query), torch.zeros_like(query[..., :1])
        for rows, columns, mask in blocks:
            asking, keys, peak = query[:, rows].flatten(1, 2), key[:, columns], peaks[:, rows]
            if query.dtype != torch.float32:
                peak.flatten(1, 2).copy_(_scores(asking, keys, mask - peak, scale).amax(dim=2, keepdim=True))
            shares = _scores(asking, keys, mask - peak, scale).softmax(dim=2)
            output[:, rows].flatten(1, 2).copy_(shares @ value[:, columns])
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value, peaks)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, peaks = ctx.saved_tensors
        of_outputs, of_query = gradients[0].contiguous(), torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(one, dtype=torch.float32) for one in (key, value))
        for rows, columns, mask in ctx.blocks:
            asking, of_output = (one[:, rows].flatten(1, 2) for one in (query, of_outputs))
            keys = key[:, columns]
            shares = _scores(asking, keys, mask - peaks[:, rows], ctx.scale).softmax(dim=2)
            of_scores = torch._softmax_backward_data(
                of_output @ value[:, columns].mT, shares, 2, shares.dtype
            )
            of_query[:, rows].flatten(1, 2).copy_(of_scores @ keys)
            of_key[:, columns].add_(of_scores.mT @ asking, alpha=ctx.scale)
            of_value[:, columns].add_(shares.mT @ of_output)
        return of_query.mul_(ctx.scale), of_key.to(key.dtype), of_value.to(value.dtype), None, None


def _scores(queries: Tensor, keys: Tensor, offsets: Tensor, scale: float) -> Tensor:
    """Offsets are added before rounding. With a row's peak taken off, the scores that matter stay precise."""
    return offsets.flatten(1, 2).baddbmm_(queries, keys.mT, alpha=scale)
