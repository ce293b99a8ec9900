"""The actor of a model that only scores tokens: the starting model for the KL term, or a teacher."""

from dataclasses import replace

import torch

from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.batch import Batch
from shoal.recipes.grpo._training.scorer import Scorer


class Reference(Scorer):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, replace(options, lora=None), learns=False)

    @torch.no_grad()
    def annotate(self, batch: Batch) -> Batch:
        parts, idle_passes = self.plan(batch)
        for part in parts:
            log_probs, _ = self.scores(batch, part)
            batch.reference_log_probs[part.rows, part.copies, : part.width] = log_probs.cpu().numpy()
        for _ in range(idle_passes):
            self.idle_pass()
        torch.cuda.empty_cache()  # for the trainer that shares this GPU
        return batch
