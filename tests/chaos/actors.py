"""The workers under test. Every value follows from its place, so that any process can check it."""

import asyncio
import os
import subprocess
import sys

import numpy as np

import shoal
from shoal import weights

SHAPE = (768, 3072)  # so that a sender's ring to each layout of receivers fills, and wraps
TENSORS = ("a", "b", "c")
_PLACES = np.arange(SHAPE[0] * SHAPE[1], dtype="float32").reshape(SHAPE)


class WrongValue(Exception):
    """What no fault excuses."""


class NotStepped(Exception):
    """A restarted trainer has no version to give until its next step."""


def batch_of(ids, width, stage):
    ids = np.asarray(ids, "int64")
    return {
        "id": ids,
        "text": [f"{one} at {stage}" for one in ids],
        "tokens": (ids * 7 + stage)[:, None] + np.arange(width),
    }


def check_rows(batch, ids, width, stage):
    if not np.array_equal(batch["id"], ids):
        raise WrongValue(f"lost or misplaced rows: {batch['id']} in place of {ids}")
    for name, column in batch_of(ids, width, stage).items():
        if not np.array_equal(batch[name], column):
            raise WrongValue(f"wrong rows in column {name!r} at stage {stage}")


class Actor:
    def __init__(self):
        self.child = subprocess.Popen(["sleep", "inf"])  # which must not outlive this worker

    def pids(self):
        return shoal.context().host, os.getpid(), self.child.pid

    def run(self, function, *args):
        return function(self, *args)

    def advance(self, batch, stage):
        width = batch["tokens"].shape[1]
        check_rows(batch, batch["id"], width, stage)
        batch["tokens"][:] = -1  # which nobody else may see
        return batch_of(batch["id"], width, stage + 1)

    def inspect(self, batch, ids, writes):
        check_rows(batch, ids, batch["tokens"].shape[1], 0)
        if writes:
            batch["tokens"][:, ::1000] = -1

    def count(self, ids, width):
        for one in ids:
            yield batch_of([one], width, 0)

    async def advance_later(self, batch, seconds):
        await asyncio.sleep(seconds)
        return self.advance(batch, 0)

    async def pass_on(self, mesh, batch):
        return await mesh.map("advance")(batch, 0)

    def _hold(self, axis):
        """Takes this rank's part of each tensor, cut along that axis."""
        rank, size = shoal.context().rank, SHAPE[axis] // shoal.context().size
        self.offset = (rank * size, 0) if axis == 0 else (0, rank * size)
        self.places = _PLACES.take(range(rank * size, (rank + 1) * size), axis)
        self.tensors = {name: self.places.copy() for name in TENSORS}

    def weights(self):
        return {name: weights.Shard(part, SHAPE, self.offset) for name, part in self.tensors.items()}


class Trainer(Actor):
    def __init__(self, shares):
        super().__init__()
        self._hold(0)
        self.version = None
        if shares:
            weights.share(self.tensors)

    def step(self, version):
        for tensor in self.tensors.values():
            np.add(self.places, version, out=tensor)
        self.version = version
        print("at version", version, "." * 100, file=sys.stderr)  # for the log to have something to write

    def weights(self):
        if self.version is None:
            raise NotStepped
        return super().weights()


class Sampler(Actor):
    def __init__(self):
        super().__init__()
        self._hold(1)

    def serve(self):
        """The one version that it holds."""
        version = self.tensors["a"][0, 0] - self.places[0, 0]
        expected = self.places + version
        if not all(np.array_equal(tensor, expected) for tensor in self.tensors.values()):
            raise WrongValue(f"torn weights: not all are of version {version:g}")
        return int(version)
