"""The reference mesh's actor: the starting model, for the KL term."""

from dataclasses import replace

import torch

from shoal.recipes.grpo._batch import Batch
from shoal.recipes.grpo._micro_batches import micro_batches
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._policy import Policy, inference_dtype
from shoal.recipes.grpo._pretrained import Pretrained


class Reference(Policy):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, replace(options, lora=None), inference_dtype(options))
        self.model.to(self.device)

    @torch.no_grad()
    def annotate(self, batch: Batch) -> Batch:
        for part in micro_batches(batch, self.options.micro_batch_tokens):
            log_probs = self.log_probs(batch, part).cpu().numpy()
            batch.reference_log_probs[part.rows, part.copies, : part.width] = log_probs
        torch.cuda.empty_cache()  # for the trainer that shares this GPU
        return batch
