"""The actor of a model that only scores tokens: the starting model for the KL term, or a teacher."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.batch import Batch, Role
from shoal.recipes.grpo._training.scorer import Scorer


class Reference(Scorer):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, replace(options, lora=None), learns=False)

    def annotate(self, batch: Batch) -> Batch:
        """With its log-probabilities, as the reference's."""
        return self._scored(batch, "reference")

    def teach(self, batch: Batch) -> Batch:
        """With its log-probabilities, as the teacher's."""
        return self._scored(batch, "teacher")

    def mean_log_probs(self, batch: Batch) -> NDArray[np.float64]:
        """Of each episode's sampled tokens, as [group, copy]. NaN for one that the batch leaves out."""
        totals = np.zeros(batch.lengths.shape)
        for row, tails in enumerate(self.teach(batch).tails):
            for tail in tails:
                totals[row, tail.copy] += tail.log_probs["teacher"].sum(dtype=np.float64)
        return totals / np.where(batch.weights > 0, batch.lengths, np.nan)

    @torch.no_grad()
    def _scored(self, batch: Batch, role: Role) -> Batch:
        parts, idle_passes = self.plan(batch)
        for part in parts:
            part.keep(role, self.scores(batch, part)[0])
        for _ in range(idle_passes):
            self.idle_pass()
        torch.cuda.empty_cache()  # for the trainer that shares this GPU
        return batch
