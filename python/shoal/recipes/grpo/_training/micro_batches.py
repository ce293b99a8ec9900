"""Cuts a rank's completions into forward passes of bounded size, and lays each out for the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import shoal
from shoal.recipes.grpo._training.batch import Batch
from shoal.recipes.grpo._training.packed_attention import Packing


@dataclass(frozen=True)
class MicroBatch:
    rows: NDArray[np.int64]  # for each completion, its group
    copies: NDArray[np.int64]  # and its place there
    width: int  # the longest completion's tokens

    def take(self, column: NDArray[Any], device: torch.device) -> Tensor:
        values = column[self.rows, self.copies]
        return torch.from_numpy(values if values.ndim == 1 else values[:, : self.width]).to(device)


# A prompt and completions of it. No completion's last token is read, since nothing follows it.
Group = tuple[list[int], list[NDArray[np.int64]]]


def micro_batches(batch: Batch, budget: int, *, packed: bool) -> Iterator[MicroBatch]:
    """Every completion that has a weight, once. One that exceeds the budget goes alone."""
    lengths, prompts = np.where(batch.weights > 0, batch.lengths, 0), list(map(len, batch.prompts))
    plan = shoal.pack(prompts, lengths.tolist(), budget) if packed else _by_length(prompts, lengths, budget)
    for members in plan:
        rows, copies = np.array(members).T
        yield MicroBatch(rows, copies, int(lengths[rows, copies].max()))


def packed_inputs(groups: list[Group], device: torch.device) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """One row with each prompt once, and the place in it that predicts each token of the completions."""
    segments: list[Any] = []
    contexts, places, end = [], [], 0
    for prompt, completions in groups:
        context = range(end, end := end + len(prompt))
        segments.append(prompt)
        contexts.append(range(0))
        for completion in completions:
            places += [np.array([context[-1]]), np.arange(end, end := end + len(completion) - 1)]
            if len(completion) > 1:
                segments.append(completion[:-1])
                contexts.append(context)
    lengths = list(map(len, segments))
    positions = [len(context) + np.arange(length) for context, length in zip(contexts, lengths, strict=True)]
    inputs = {
        "input_ids": torch.from_numpy(np.concatenate(segments))[None].to(device),
        "position_ids": torch.from_numpy(np.concatenate(positions))[None].to(device),
        "packing": Packing(lengths, contexts, device),
    }
    return inputs, np.concatenate(places)


def padded_inputs(groups: list[Group], device: torch.device) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """A row for each completion. Padding comes last, where no causal layer sees it, so it needs no mask."""
    pairs = [(prompt, completion) for prompt, completions in groups for completion in completions]
    width = max(len(prompt) + len(completion) - 1 for prompt, completion in pairs)
    tokens, places = np.zeros((len(pairs), width), np.int64), []
    for row, (prompt, completion) in enumerate(pairs):
        tokens[row, : len(prompt) + len(completion) - 1] = np.concatenate([prompt, completion[:-1]])
        places.append(row * width + len(prompt) - 1 + np.arange(len(completion)))
    return {"input_ids": torch.from_numpy(tokens).to(device)}, np.concatenate(places)


def _by_length(
    prompts: list[int], lengths: NDArray[np.int64], budget: int
) -> Iterator[list[tuple[int, int]]]:
    """For padded passes, in which every completion costs as much as the longest with its prompt."""
    members = np.argwhere(lengths).tolist()
    order = sorted(((prompts[row] + int(lengths[row, at]), row, at) for row, at in members), reverse=True)
    while order:
        count = max(1, budget // order[0][0])
        yield sorted((row, copy) for _, row, copy in order[:count])
        del order[:count]
