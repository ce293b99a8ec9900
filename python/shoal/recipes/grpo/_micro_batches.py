"""Cuts a rank's completions into forward passes of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.recipes.grpo._batch import Batch


@dataclass(frozen=True)
class MicroBatch:
    rows: NDArray[np.int64]  # for each completion, its group
    copies: NDArray[np.int64]  # and its place there
    width: int  # the longest completion's tokens

    def take(self, column: NDArray[Any], device: torch.device) -> Tensor:
        values = column[self.rows, self.copies]
        return torch.from_numpy(values if values.ndim == 1 else values[:, : self.width]).to(device)


def micro_batches(batch: Batch, budget: int) -> Iterator[MicroBatch]:
    """Every completion that has a weight, once. Padding counts as tokens; a prompt counts once a pass.

    A group stays together as far as it fits, and a completion that exceeds the budget goes alone.
    """
    lengths = np.where(batch.weights > 0, batch.lengths, 0)
    order = [
        (row, copy)
        for row in np.argsort(-lengths.max(axis=1), kind="stable")
        for copy in np.argsort(-lengths[row], kind="stable")
        if lengths[row, copy]
    ]
    while order:
        prompts: set[int] = set()
        count = width = prompt_width = 0
        for row, copy in order:
            prompts.add(row)
            prompt_width = max(prompt_width, len(batch.prompts[row]))
            wider = max(width, int(lengths[row, copy]))
            if count and len(prompts) * prompt_width + (count + 1) * wider > budget:
                break
            count, width = count + 1, wider
        rows, copies = np.array(order[:count]).T
        yield MicroBatch(rows, copies, width)
        del order[:count]
