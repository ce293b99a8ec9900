"""Attention over the paged cache, behind transformers' attention interface.

Queries, keys and values are [sequence, head, position, channel], and results have positions before heads.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shoal.rollouts._samplers.transformers.pages import PAGE, Layer, Pages

_NAME = "shoal_sampler"
_QUERIES_AT_ONCE = 1024  # under a mask, which would otherwise be quadratic
_TOKENS_GATHERED = 2**18  # at once


class Span(NamedTuple):
    """The positions of a prompt that a pass computes."""

    start: int
    end: int
    table: Tensor | None  # its pages, if they hold the positions before


class Prefill:
    """The spans of prompts, end to end in one row. `pages` and `slots` say where each token is stored."""

    def __init__(self, cache: Pages, spans: list[Span], pages: Tensor, slots: Tensor) -> None:
        self._cache, self._spans, self._places = cache, spans, (pages, slots)
        self._calls = itertools.count()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, **_: Any
    ) -> Tensor:
        layer = self._cache.write(next(self._calls), *self._places, key[0], value[0])
        lengths = [span.end - span.start for span in self._spans]
        pieces = (torch.split(one, lengths, dim=2) for one in (query, key, value))
        parts: list[Tensor] = []
        for span, q, k, v in zip(self._spans, *pieces, strict=True):
            if span.table is not None:
                k, v = (held[:, span.table].to(v.dtype).flatten(1, 2)[None, :, : span.end] for held in layer)
            # Not every fused kernel takes grouped heads, and the unfused one is quadratic in memory.
            k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], dim=1) for one in (k, v))
            parts += _causal(q, k, v, scale, window)
        return torch.cat([part.transpose(1, 2) for part in parts], dim=1)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Iterator[Tensor]:
    """The queries are those of the last positions."""
    length = key.shape[2]
    first = length - query.shape[2]
    if not first and (window is None or length <= window):
        yield scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        return
    positions = torch.arange(length, device=query.device)
    for start in range(first, length, _QUERIES_AT_ONCE):
        end = start + _QUERIES_AT_ONCE
        seen = slice(max(0, start - window) if window else 0, end)
        mask = _visible(positions[start:end], positions[seen], window)
        yield scaled_dot_product_attention(
            query[:, :, start - first : end - first], key[:, :, seen], value[:, :, seen], mask, scale=scale
        )


def _visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    ages = queries[:, None] - keys
    return ages >= 0 if window is None else (ages >= 0) & (ages < window)


class Decode(ABC):
    """One token of each sequence. A row of `table` lists a sequence's pages."""

    def __init__(self, cache: Pages, table: Tensor, positions: Tensor) -> None:
        self._cache, self._table, self._positions = cache, table, positions
        self._places = table.gather(1, positions[:, None] // PAGE)[:, 0], positions % PAGE
        self._calls = itertools.count()
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, **_: Any
    ) -> Tensor:
        new = key[:, :, 0].transpose(0, 1), value[:, :, 0].transpose(0, 1)
        layer = self._cache.write(next(self._calls), *self._places, *new)
        if window not in self._masks:
            slots = torch.arange(self._table.shape[1] * PAGE, device=query.device)
            visible = _visible(self._positions, slots, window)[:, None, None]
            self._masks[window] = torch.where(visible, 0, -torch.inf).to(layer.keys.dtype)
        attended = self._attend(query, layer, self._masks[window], scale)
        return attended.reshape(len(query), 1, query.shape[1], -1)

    @abstractmethod
    def _attend(self, query: Tensor, layer: Layer, mask: Tensor, scale: float) -> Tensor: ...


class GatheredDecode(Decode):
    """For GPUs: copies one layer's pages into rows for the fused kernel. Nothing waits for the device."""

    def _attend(self, query: Tensor, layer: Layer, mask: Tensor, scale: float) -> Tensor:
        # The heads that share a key head go as its positions, so that it is not repeated.
        query = query.reshape(len(query), len(layer.keys), -1, query.shape[-1]).to(layer.values.dtype)
        rows = max(1, _TOKENS_GATHERED // mask.shape[-1])
        parts = []
        pieces = (torch.split(one, rows) for one in (query, self._table, mask))
        for queries, table, hidden in zip(*pieces, strict=True):
            keys, values = (held[:, table].flatten(2, 3).transpose(0, 1).to(query.dtype) for held in layer)
            parts.append(scaled_dot_product_attention(queries, keys, values, hidden, scale=scale))
        return torch.cat(parts) if len(parts) > 1 else parts[0]


class InPlaceDecode(Decode):
    """For CPUs: both products are weighted sums of the cache's rows, which `embedding_bag` reads in place.

    A page's scores are its keys' channels weighted by the query's, so keys are stored channel by channel.
    """

    def __init__(self, cache: Pages, table: Tensor, positions: Tensor) -> None:
        super().__init__(cache, table, positions)
        self._bags: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def _attend(self, query: Tensor, layer: Layer, mask: Tensor, scale: float) -> Tensor:
        sequences, heads, _, channels = query.shape
        pages = self._table.shape[1]
        weights = (query.float() * scale).expand(-1, -1, pages, -1)
        scores = self._sums(layer.keys.mT, weights, heads, bag=channels)
        probs = scores.view(sequences, heads, 1, -1).add_(mask).softmax(dim=-1)
        return self._sums(layer.values, probs.to(layer.values.dtype), heads, bag=pages * PAGE)

    def _sums(self, held: Tensor, weights: Tensor, heads: int, bag: int) -> Tensor:
        """Weights the rows of [sequence, head, page] in `held`, and adds up each `bag` of them."""
        key_heads, size, rows, width = held.shape
        if (shape := (heads, key_heads, rows, bag)) not in self._bags:
            key_head = torch.arange(heads) // (heads // key_heads)
            pages = key_head[:, None] * size + self._table[:, None]
            indices = (pages[..., None] * rows + torch.arange(rows)).flatten()
            self._bags[shape] = indices, torch.arange(0, len(indices) + 1, bag)
        indices, offsets = self._bags[shape]
        return torch.embedding_bag(
            held.view(-1, width), indices, offsets, False, 0, False, weights.flatten(), True
        )[0]


def forward(model: Any, attend: Any, tokens: Tensor, positions: Tensor, keep: Tensor | int) -> Tensor:
    """The [token, vocabulary] logits at `keep`, with `attend` in place of the model's attention."""
    with _our_attention(model.config.get_text_config()):
        output = model(
            input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=keep, attend=attend
        )
    logits: Tensor = output.logits
    return logits.flatten(0, 1)


@contextlib.contextmanager
def _our_attention(config: Any) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = before


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Any,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(query, key, value, scale, sliding_window, attention_mask=attention_mask, **others), None


transformers.AttentionInterface.register(_NAME, _attention)
