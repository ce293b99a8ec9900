"""Decides which completions run, and gives each its next token."""

from collections import deque
from collections.abc import Collection
from typing import Any

import torch

from shoal.recipes.grpo._sampling.engine.drawing import draw
from shoal.recipes.grpo._sampling.engine.padded import PaddedRunner
from shoal.recipes.grpo._sampling.engine.paged import PagedRunner
from shoal.recipes.grpo._sampling.engine.prepacking import PrepackedWeights
from shoal.recipes.grpo._sampling.engine.probe import page_bytes
from shoal.recipes.grpo._sampling.engine.requests import Completion, Group, Request, completions_of

_MOST_RUNNING = 256  # bounds a step's logits
_MOST_PREFILL = 4096  # prompt tokens in a step, which bounds its activations and the others' wait
_WORTH_PREPACKING = 16  # steps that win back its time


class Engine:
    """Takes requests at any time. Each `step` starts those that have room, and adds a token to all that run.

    The cache holds at most `cache_tokens`, or else `cache_bytes`. A completion that needs more runs alone.
    """

    def __init__(
        self,
        model: Any,
        *,
        stops: Collection[int],
        temperature: float,
        top_p: float,
        cache_bytes: int,
        cache_tokens: int | None = None,
    ) -> None:
        self._stops, self._temperature, self._top_p = frozenset(stops), temperature, top_p
        self._prepacked = PrepackedWeights(model)
        self._waiting: deque[Group] = deque()
        self._running: list[Completion] = []
        self.runner: PagedRunner | PaddedRunner
        if size := page_bytes(model):
            self.runner = PagedRunner(model, cache_tokens or PagedRunner.tokens_in(cache_bytes, size))
        else:
            self.runner = PaddedRunner(model, cache_tokens or PaddedRunner.tokens_in(cache_bytes, model))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> list[Completion]:
        """Its completions, as yet empty."""
        completions = completions_of(request)
        self._waiting.append(list(completions))
        return completions

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Returns the completions that ended."""
        logits = [self.runner.decode(self._running)] if self._running else []
        if groups := self._admit():
            if any(group[0].request.limit >= _WORTH_PREPACKING for group in groups):
                self._prepacked.pack()
            owners = [owner for owner, group in enumerate(groups) for _ in group]
            logits.append(self.runner.prefill(groups)[owners])
            self._running += [completion for group in groups for completion in group]
        if not logits:
            return []

        draws = [one.draws[len(one.tokens)] if one.draws else None for one in self._running]
        joined = torch.cat(logits) if len(logits) > 1 else logits[0]
        drawn = draw(joined, draws, self._temperature, self._top_p)
        going: list[Completion] = []
        ended: list[Completion] = []
        for one, token, log_prob in zip(self._running, *drawn, strict=True):
            one.tokens.append(token)
            one.log_probs.append(log_prob)
            (ended if token in self._stops or len(one.tokens) == one.request.limit else going).append(one)
        self._running = going
        if ended:
            self.runner.drop(ended)
        return ended

    def weights_changed(self) -> None:
        """Call between steps. Running completions keep their cache, which no later request reads."""
        self._prepacked.forget_trained()

    def clear(self) -> None:
        """Abandons all requests, and frees the cache's memory."""
        self._waiting.clear()
        self._running = []
        self.runner.clear()

    def _admit(self) -> list[Group]:
        """In order of arrival. Room for a whole completion is set aside, so none is ever evicted."""
        groups: list[Group] = []
        running, prefill = len(self._running), 0
        while self._waiting:
            group = self._waiting[0]
            prefill += len(group[0].request.prompt)
            if groups and prefill > _MOST_PREFILL:
                break
            if running + len(group) > _MOST_RUNNING or not self.runner.has_room([*groups, group]):
                if running:
                    break
                if half := len(group) // 2:  # it would never fit whole
                    self._waiting[0] = group[half:]
                    self._waiting.appendleft(group[:half])
                    prefill = 0
                    continue
            groups.append(self._waiting.popleft())
            running += len(group)
        return groups
