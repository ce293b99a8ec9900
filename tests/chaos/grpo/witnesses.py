"""The recipe's trainer and batcher, with records of their own that owe nothing to the driver's."""

import json
import re
from pathlib import Path

import torch
import torch.distributed as dist

from shoal.recipes.grpo._episodes.batcher import Batcher
from shoal.recipes.grpo._loop import learn
from shoal.recipes.grpo._training.trainer import Trainer

from .audit import BOUND, ENDLESS, LEARNT_FILE, ROWS


class CountingTrainer(Trainer):
    """Its count of each row's episodes is saved and restored with the weights."""

    here = None

    def __init__(self, start, options):
        super().__init__(start, options)
        CountingTrainer.here = self
        self._decode, self._learnt = start.tokenizer().decode, torch.zeros(ROWS, dtype=torch.int64)

    def step(self, batch):
        new = torch.zeros_like(self._learnt)
        for prefix, lengths in zip(batch.prefixes, batch.lengths, strict=True):
            if lengths.any():
                new[int(re.search(r"Game (\d+)\.", self._decode(prefix))[1])] += int((lengths > 0).sum())
        dist.all_reduce(new)
        self._learnt += new
        return super().step(batch)

    def save_model(self, folder):
        super().save_model(folder)
        if dist.get_rank() == 0:
            (folder / LEARNT_FILE).write_text(json.dumps(self._learnt.tolist()))

    def _state(self):
        return super()._state() | {"learnt": self._learnt}


class CheckingBatcher(Batcher):
    def batch(self, tickets, rewards):
        now = int(CountingTrainer.here.steps_learnt)
        for ticket in tickets:
            for episode in self._held[ticket].episodes:
                ages = [now - version for version in episode.versions]
                assert all(0 <= age <= self._options.staleness for age in ages), f"beyond the bound: {ages}"
        return super().batch(tickets, rewards)


def learn_until_told(roles, groups, options, report):
    """The run then ends as one does that was given so many steps, and so must exit with 0."""
    for step in learn(roles, groups, options, report):
        if options.steps == ENDLESS and Path("finish").exists():
            object.__setattr__(options, "steps", step + BOUND + 1)
        yield step
        if step == options.steps:
            return
