"""Runs a model over a paged cache, in which sequences share the pages of what they start with."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.rollouts._samplers.transformers.attention import (
    GatheredDecode,
    InPlaceDecode,
    Prefill,
    Span,
    forward,
)
from shoal.rollouts._samplers.transformers.graphs import Graphs, rounded_up
from shoal.rollouts._samplers.transformers.pages import BLANK, PAGE, Pages
from shoal.rollouts._samplers.transformers.prefixes import Match, Prefix
from shoal.rollouts._samplers.transformers.sequences import Group, Sequence


@dataclass
class _Held:
    table: list[int]  # its pages so far, in order
    is_stale: bool = False  # whether older weights wrote any of them


class _Added(NamedTuple):
    group: Group
    prefix: Prefix
    match: Match


class PagedRunner:
    """Room for a sequence's end is counted from its start, but pages are taken only as it reaches them."""

    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._device = model, model.device
        self.cache = Pages(tokens // PAGE)
        self._held: dict[Sequence, _Held] = {}
        self._promised = 0  # pages that those have yet to take
        self._added: list[_Added] = []
        self._graphs = Graphs(self._decode) if self._device.type == "cuda" else None

    @staticmethod
    def tokens_in(memory: int, page_bytes: int) -> int:
        return memory // page_bytes * PAGE

    def cost(self, group: Group) -> tuple[int, bool]:
        """The tokens that its prefill would compute, and whether there is room for it."""
        prompt, match = group[0].request.prompt, _prefix(group).find(self.cache)
        shared = len(prompt) // PAGE
        needed = shared - sum(map(self.cache.is_used, match.whole))
        needed += sum(_pages_at_most(one) - shared for one in group)
        return len(prompt) - match.tokens, self.cache.used + self._promised + needed <= self.cache.most

    def add(self, group: Group) -> None:
        """To the next prefill. Later groups there can share its whole pages, as a layer first writes all."""
        cache, cohort, prefix = self.cache, group[0].cohort, _prefix(group)
        match = prefix.find(cache)
        whole, rest = divmod(len(group[0].request.prompt), PAGE)
        cache.share(match.whole, cohort)
        shared = match.whole + cache.take(whole - len(match.whole), cohort)
        prefix.name_whole_pages(cache, shared)
        for one in group:
            if one is not group[0]:
                cache.share(shared, cohort)
            self._held[one] = held = _Held(shared + cache.take(bool(rest), cohort))
            self._promised += _pages_at_most(one) - len(held.table)
        self._added.append(_Added(group, prefix, match))

    def prefill(self) -> Tensor:
        """The logits after the prompt of each group that was added."""
        added, self._added = self._added, []
        self._allocate()
        tokens: list[int] = []
        positions: list[int] = []
        pages: list[int] = []
        spans, fresh, copied_before, copied_after = [], [], [], []
        for group, _, (whole, source, start) in added:
            prompt, (table, *others) = group[0].request.prompt, (self._held[one].table for one in group)
            tokens += prompt[start:]
            positions += range(start, len(prompt))
            pages += [table[at // PAGE] for at in range(start, len(prompt))]
            spans.append(Span(start, len(prompt), self._tensor(table) if start else None))
            fresh += table[len(whole) + (source is not None) :]
            if source is not None:
                copied_before.append((source, table[len(whole)], start % PAGE))
            # Each sequence goes on in the page where its prompt ends, so it needs a copy of its own.
            copied_after += [(table[-1], own[-1], len(prompt) % PAGE) for own in others if len(prompt) % PAGE]

        self._copy(copied_before)  # first, since a source may have been evicted for one of the fresh
        self.cache.wipe(self._tensor(fresh))
        places = self._tensor(positions)
        attend = Prefill(self.cache, spans, self._tensor(pages), places % PAGE)
        ends = self._tensor(list(itertools.accumulate(span.end - span.start for span in spans))) - 1
        logits = forward(self._model, attend, self._tensor([tokens]), places[None], ends)
        self._copy(copied_after)
        for group, prefix, _ in added:
            prefix.name_last_page(self.cache, self._held[group[0]].table)
        return logits

    def decode(self, running: list[Sequence]) -> Tensor:
        """The logits after each one's last token."""
        self._extend([one for one in running if one.position == len(self._held[one].table) * PAGE])
        rows, width = len(running), max(one.position for one in running) // PAGE + 1
        if self._graphs:
            rows, width = rounded_up(rows, least=8), rounded_up(width, least=4)
        inputs = np.full((rows, 2 + width), BLANK)
        for row, one in zip(inputs, running, strict=False):
            table = self._held[one].table
            row[: 2 + len(table)] = one.tokens[-1], one.position, *table
        return (self._graphs or self._decode)(torch.from_numpy(inputs).to(self._device))[: len(running)]

    def drop(self, ended: list[Sequence]) -> None:
        for one in ended:
            held = self._held.pop(one)
            self._promised -= _pages_at_most(one) - len(held.table)
            if not held.is_stale:
                prefix = Prefix(one.request.prompt + one.tokens[:-1], one.cohort)
                prefix.name_whole_pages(self.cache, held.table)
                prefix.name_last_page(self.cache, held.table)
            self.cache.give_back(held.table, one.cohort)

    def weights_changed(self) -> None:
        self.cache.forget_names()
        for held in self._held.values():
            held.is_stale = True

    def clear(self) -> None:
        self.cache, self._promised = Pages(self.cache.most), 0
        self._held.clear()
        self._added.clear()
        if self._graphs:
            self._graphs.clear()

    def _extend(self, full: list[Sequence]) -> None:
        if full:
            for one in full:
                self._held[one].table += self.cache.take(1, one.cohort)
            self._promised -= len(full)
            self._allocate()
            self.cache.wipe(self._tensor([self._held[one].table[-1] for one in full]))

    def _allocate(self) -> None:
        if self.cache.allocate() and self._graphs:
            self._graphs.clear()

    def _copy(self, copies: list[tuple[int, int, int]]) -> None:
        if copies:
            self.cache.copy(*self._tensor(copies).T)

    def _decode(self, inputs: Tensor) -> Tensor:
        """A row of `inputs` is a token, its position and its sequence's pages."""
        kernel = GatheredDecode if self._graphs else InPlaceDecode
        attend = kernel(self.cache, inputs[:, 2:], inputs[:, 1])
        return forward(self._model, attend, inputs[:, :1], inputs[:, 1:2], keep=1)

    def _tensor(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)


def _prefix(group: Group) -> Prefix:
    return Prefix(group[0].request.prompt, group[0].cohort)


def _pages_at_most(one: Sequence) -> int:
    """A last token is never stored."""
    return -(-(len(one.request.prompt) + one.request.max_tokens - 1) // PAGE)
