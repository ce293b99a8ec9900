"""Runs a model over a paged cache, in which a group's completions share their prompt's whole pages."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.recipes.grpo._sampling.engine.attention import GatheredDecode, InPlaceDecode, Prefill, forward
from shoal.recipes.grpo._sampling.engine.graphs import Graphs, rounded_up
from shoal.recipes.grpo._sampling.engine.pages import BLANK, PAGE, Pages
from shoal.recipes.grpo._sampling.engine.requests import Completion, Group, Request


@dataclass
class _Prompt:
    pages: list[int]
    readers: int


class PagedRunner:
    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._device = model, model.device
        self.cache = Pages(tokens // PAGE)
        self._held: dict[Completion, tuple[_Prompt, list[int]]] = {}  # with all its pages, in order
        self._graphs = Graphs(self._decode) if self._device.type == "cuda" else None

    @staticmethod
    def tokens_in(memory: int, page_bytes: int) -> int:
        return memory // page_bytes * PAGE

    def has_room(self, groups: list[Group]) -> bool:
        return self.cache.used + _needed(groups) <= self.cache.most

    def prefill(self, groups: list[Group]) -> Tensor:
        """The logits after each group's prompt."""
        if self.cache.make_room(_needed(groups)) and self._graphs:
            self._graphs.clear()
        tables = [self._allot(group) for group in groups]
        self.cache.wipe(self._tensor(sorted({page for own in tables for table in own for page in table})))

        prompts = [group[0].request.prompt for group in groups]
        lengths = list(map(len, prompts))
        positions = self._tensor([position for length in lengths for position in range(length)])
        pages = [own[0][at // PAGE] for own, n in zip(tables, lengths, strict=True) for at in range(n)]
        attend = Prefill(self.cache, lengths, self._tensor(pages), positions % PAGE)
        tokens = self._tensor([token for prompt in prompts for token in prompt])
        ends = self._tensor(list(itertools.accumulate(lengths))) - 1
        logits = forward(self._model, attend, tokens[None], positions[None], ends)

        # Each completion goes on in the page where its prompt ends, so it needs a copy of its own.
        copies = [
            (first[length // PAGE], table[length // PAGE])
            for (first, *others), length in zip(tables, lengths, strict=True)
            for table in others
            if length % PAGE
        ]
        if copies:
            self.cache.copy(*self._tensor(copies).T)
        return logits

    def decode(self, running: list[Completion]) -> Tensor:
        """The logits after each one's last token."""
        rows, width = len(running), max(one.position for one in running) // PAGE + 1
        if self._graphs:
            rows, width = rounded_up(rows, least=8), rounded_up(width, least=4)
        inputs = np.full((rows, 2 + width), BLANK)
        for row, one in zip(inputs, running, strict=False):
            table = self._held[one][1][:width]
            row[: 2 + len(table)] = one.tokens[-1], one.position, *table
        return (self._graphs or self._decode)(torch.from_numpy(inputs).to(self._device))[: len(running)]

    def drop(self, ended: list[Completion]) -> None:
        for one in ended:
            prompt, table = self._held.pop(one)
            prompt.readers -= 1
            self.cache.give_back(table[len(prompt.pages) :] if prompt.readers else table)

    def clear(self) -> None:
        self.cache = Pages(self.cache.most)
        self._held.clear()
        if self._graphs:
            self._graphs.clear()

    def _allot(self, group: Group) -> list[list[int]]:
        shared, own = _pages(group[0].request)
        prompt = _Prompt(self.cache.take(shared), len(group))
        tables = [prompt.pages + self.cache.take(own) for _ in group]
        self._held.update((one, (prompt, table)) for one, table in zip(group, tables, strict=True))
        return tables

    def _decode(self, inputs: Tensor) -> Tensor:
        """A row of `inputs` is a token, its position and its sequence's pages."""
        kernel = GatheredDecode if self._graphs else InPlaceDecode
        attend = kernel(self.cache, inputs[:, 2:], inputs[:, 1])
        return forward(self._model, attend, inputs[:, :1], inputs[:, 1:2], keep=1)

    def _tensor(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, device=self._device)


def _pages(request: Request) -> tuple[int, int]:
    """Those that its completions share, and each one's own. A last token is never stored."""
    shared = len(request.prompt) // PAGE
    return shared, -(-(len(request.prompt) + request.limit - 1) // PAGE) - shared


def _needed(groups: list[Group]) -> int:
    sizes = ((*_pages(group[0].request), len(group)) for group in groups)
    return sum(shared + own * copies for shared, own, copies in sizes)
