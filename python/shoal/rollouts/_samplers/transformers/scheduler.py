"""Decides which sequences run, and gives each its next token."""

import bisect
import contextlib
from collections import deque
from collections.abc import Collection
from typing import Any

import torch

from shoal.rollouts._samplers.transformers.drawing import draw_for
from shoal.rollouts._samplers.transformers.padded import PaddedRunner
from shoal.rollouts._samplers.transformers.paged import PagedRunner
from shoal.rollouts._samplers.transformers.prepacking import PrepackedWeights
from shoal.rollouts._samplers.transformers.probe import page_bytes
from shoal.rollouts._samplers.transformers.sequences import Group, Sequence

_MOST_RUNNING = 256  # bounds a step's logits
_MOST_PREFILL = 4096  # prompt tokens in a step, which bounds its activations and the others' wait
_WORTH_PREPACKING = 16  # steps that win back its time


class Engine:
    """Takes requests at any time. Each `step` starts those that have room, and adds a token to all that run.

    The cache holds at most `cache_tokens`, or else `cache_bytes`. A sequence that needs more runs alone.
    """

    def __init__(
        self, model: Any, *, stops: Collection[int], cache_bytes: int, cache_tokens: int | None = None
    ) -> None:
        self.stops = frozenset(stops)
        self._prepacked = PrepackedWeights(model)
        self._waiting: deque[Group] = deque()
        self._running: list[Sequence] = []
        self.runner: PagedRunner | PaddedRunner
        if size := page_bytes(model):
            self.runner = PagedRunner(model, cache_tokens or PagedRunner.tokens_in(cache_bytes, size))
        else:
            self.runner = PaddedRunner(model, cache_tokens or PaddedRunner.tokens_in(cache_bytes, model))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, sequences: list[Sequence]) -> None:
        """Those of one cohort, or of none. Equal prompts are computed once."""
        groups: dict[tuple[int, ...], Group] = {}
        for one in sequences:
            groups.setdefault(tuple(one.request.prompt), []).append(one)
        for group in groups.values():
            bisect.insort(self._waiting, group, key=lambda group: group[0].request.began)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences that got a token."""
        logits = []
        if self._running:
            with self._weights_for(self._running):
                logits.append(self.runner.decode(self._running))
        groups = self._admit()
        started = [one for group in groups for one in group]
        if started:
            owners = [owner for owner, group in enumerate(groups) for _ in group]
            with self._weights_for(started):
                logits.append(self.runner.prefill()[owners])
        if stepped := self._running + started:
            draw_for(stepped, torch.cat(logits) if len(logits) > 1 else logits[0])
            self._running = stepped
            self._drop({one for one in stepped if self.has_ended(one)})
        return stepped

    def has_ended(self, one: Sequence) -> bool:
        return one.tokens[-1] in self.stops or len(one.tokens) == one.request.max_tokens

    @torch.inference_mode()
    def abort(self, sequences: set[Sequence]) -> None:
        left = ([one for one in group if one not in sequences] for group in self._waiting)
        self._waiting = deque(filter(None, left))
        self._drop(sequences)

    def weights_changed(self) -> None:
        """Call between steps. Running sequences keep their cache, which no later request reads."""
        self._prepacked.forget_trained()
        self.runner.weights_changed()

    def clear(self) -> None:
        """Abandons all requests, and frees the cache's memory."""
        self._waiting.clear()
        self._running = []
        self.runner.clear()

    def _drop(self, gone: set[Sequence]) -> None:
        if ended := [one for one in self._running if one in gone]:
            self._running = [one for one in self._running if one not in gone]
            self.runner.drop(ended)

    def _weights_for(self, sequences: list[Sequence]) -> contextlib.AbstractContextManager[None]:
        is_worth_it = any(one.request.max_tokens >= _WORTH_PREPACKING for one in sequences)
        return self._prepacked.in_use() if is_worth_it else contextlib.nullcontext()

    def _admit(self) -> list[Group]:
        """The oldest group's first, since trainers wait for that one soonest, and then in order of arrival.

        Room for a whole sequence is set aside, so none is ever evicted.
        """
        groups: list[Group] = []
        running, prefill = len(self._running), 0
        while self._waiting:
            group = self._waiting[0]
            tokens, has_room = self.runner.cost(group)
            if groups and prefill + tokens > _MOST_PREFILL:
                break
            if running + len(group) > _MOST_RUNNING or not has_room:
                if running:
                    break
                if half := len(group) // 2:  # it would never fit whole
                    self._waiting[0] = group[half:]
                    self._waiting.appendleft(group[:half])
                    continue
            self.runner.add(group)
            groups.append(self._waiting.popleft())
            running += len(group)
            prefill += tokens
        return groups
