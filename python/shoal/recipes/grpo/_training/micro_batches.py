"""Cuts a rank's traces into forward passes of bounded size, and lays each out for the model."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import shoal
from shoal.recipes.grpo._training.batch import Batch, Role, Tail
from shoal.recipes.grpo._training.packed_attention import Packing

# A prefix, and tails that follow it. No tail's last token is read, since nothing follows it.
Group: TypeAlias = tuple[NDArray[np.int64], list[Tail]]


@dataclass(frozen=True)
class MicroBatch:
    """A sequence is the sampled tokens of one trace, or of all of an episode's, in a row of the loss."""

    sequences: list[list[Tail]]
    rows: NDArray[np.int64]  # for each, its group

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.array([sum(tail.mask.sum() for tail in tails) for tails in self.sequences])

    @property
    def real(self) -> NDArray[np.bool_]:
        """[sequence, position]; whether it has a token."""
        lengths = self.lengths
        return np.arange(lengths.max()) < lengths[:, None]

    @property
    def tails(self) -> list[Tail]:
        return [tail for tails in self.sequences for tail in tails]

    def groups(self, batch: Batch) -> list[Group]:
        members = itertools.groupby(zip(self.rows, self.sequences, strict=True), key=lambda member: member[0])
        return [(batch.prefixes[row], [one for _, tails in own for one in tails]) for row, own in members]

    def take(self, column: NDArray[Any], device: torch.device) -> Tensor:
        """From [group, copy] to [sequence]."""
        return torch.from_numpy(column[self.rows, [tails[0].copy for tails in self.sequences]]).to(device)

    def log_probs(self, role: Role, device: torch.device) -> Tensor:
        """[sequence, position]."""
        values = np.zeros((real := self.real).shape, np.float32)
        values[real] = np.concatenate([tail.log_probs[role] for tail in self.tails])
        return torch.from_numpy(values).to(device)

    def keep(self, role: Role, log_probs: Tensor) -> None:
        """The reverse of `log_probs`."""
        tails, flat = self.tails, log_probs.cpu().numpy()[self.real]
        ends = np.cumsum([tail.mask.sum() for tail in tails])
        for tail, values in zip(tails, np.split(flat, ends[:-1]), strict=True):
            tail.log_probs[role] = values


def micro_batches(batch: Batch, budget: int, *, packed: bool, whole_episodes: bool) -> Iterator[MicroBatch]:
    """Every tail once. A sequence that exceeds the budget goes alone."""
    sequences = [
        [list(own) for _, own in itertools.groupby(tails, key=lambda tail: tail.copy)]
        if whole_episodes
        else [[tail] for tail in tails]
        for tails in batch.tails
    ]
    prefixes = list(map(len, batch.prefixes))
    sizes = [[[len(tail.tokens) for tail in tails] for tails in group] for group in sequences]
    totals = (map(sum, group) for group in sizes)
    for members in shoal.pack(prefixes, totals, budget) if packed else _by_length(prefixes, sizes, budget):
        yield MicroBatch([sequences[row][at] for row, at in members], np.array(members)[:, 0])


def packed_inputs(groups: list[Group], device: torch.device) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """One row with each prefix once, and the place in it that predicts each sampled token."""
    segments, contexts, places, end = [], [], [], 0
    for prefix, tails in groups:
        context = range(end, end := end + len(prefix))
        if context:
            segments.append(prefix)
            contexts.append(range(0))
        for tail in tails:
            # With no prefix, a tail's first token was given, so its place is not used.
            before = np.append(context.stop - 1, np.arange(end, end := end + len(tail.tokens) - 1))
            places.append(before[tail.mask])
            if len(tail.tokens) > 1:
                segments.append(tail.tokens[:-1])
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
    """A row for each trace. Padding comes last, where no causal layer sees it, so it needs no mask."""
    pairs = [(prefix, tail) for prefix, tails in groups for tail in tails]
    width = max(len(prefix) + len(tail.tokens) - 1 for prefix, tail in pairs)
    tokens, places = np.zeros((len(pairs), width), np.int64), []
    for row, (prefix, tail) in enumerate(pairs):
        tokens[row, : len(prefix) + len(tail.tokens) - 1] = np.concatenate([prefix, tail.tokens[:-1]])
        places.append(row * width + len(prefix) - 1 + np.flatnonzero(tail.mask))
    return {"input_ids": torch.from_numpy(tokens).to(device)}, np.concatenate(places)


def _by_length(
    prefixes: list[int], sizes: list[list[list[int]]], budget: int
) -> Iterator[list[tuple[int, int]]]:
    """For padded passes, in which every trace costs as much as the longest."""
    order = sorted(
        (prefixes[row] + max(own), row, at) for row, group in enumerate(sizes) for at, own in enumerate(group)
    )
    while order:
        width, row, at = order.pop()
        members, room = [(row, at)], budget // width - len(sizes[row][at])
        while order and (room := room - len(sizes[order[-1][1]][order[-1][2]])) >= 0:
            members.append(order.pop()[1:])
        yield sorted(members)
