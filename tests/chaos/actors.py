"""The workers under test. Every value follows from its place, so that any process can check it."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import shoal
from shoal import weights

SHAPE = (768, 3072)  # so that a sender's ring to each layout of receivers fills, and wraps
TENSORS = ("a", "b", "c")
NAMED = 1000  # a push that names its version calls it this many times the trainers' own
GRID = np.s_[::37, ::101]  # enough elements to have some from every trainer, and quick to read
READ_SECONDS = 0.02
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

    def _hold(self, axis, part, parts):
        """Takes that part of each tensor, cut along that axis."""
        size = SHAPE[axis] // parts
        self.offset = (part * size, 0) if axis == 0 else (0, part * size)
        self.places = _PLACES.take(range(part * size, (part + 1) * size), axis)
        self.tensors = {name: self.places.copy() for name in TENSORS}

    def weights(self):
        return {name: weights.Shard(part, SHAPE, self.offset) for name, part in self.tensors.items()}


class Trainer(Actor):
    def __init__(self, shares):
        super().__init__()
        self._hold(0, shoal.context().rank, shoal.context().size)
        self.version = None
        if shares:
            weights.share(self.tensors)

    def step(self, version):
        for tensor in self.tensors.values():
            np.add(self.places, version, out=tensor)
        self.version = version
        print("at version", version, "." * 100, file=sys.stderr)  # for the log to have something to write

    def step_on(self):
        if self.version is not None:
            self.step(self.version + 1)

    def weights(self):
        if self.version is None:
            raise NotStepped
        return super().weights()


class Sampler(Actor):
    def __init__(self, is_replica):
        super().__init__()
        self._hold(1, 0 if is_replica else shoal.context().rank, 2)
        self._readers = []
        self._own_thread = ThreadPoolExecutor(1)

    def serve(self):
        """The one version that it holds."""
        return self._version_in(...)

    async def keep_reading(self):
        """In tasks that outlive the call, since a push would wait for the driver's own."""
        ways = self._read_in_a_task, self._read_in_a_job, self._read_in_own_thread
        self._readers = self._readers or [asyncio.create_task(_repeat(way)) for way in ways]
        for reader in filter(asyncio.Task.done, self._readers):
            reader.result()

    async def _read_in_a_task(self):
        async with weights.reading() as number:
            with self._unchanged(number):
                await asyncio.sleep(READ_SECONDS)

    async def _read_in_a_job(self):
        def read_in_a_job():
            with self._unchanged(weights.version()):
                time.sleep(READ_SECONDS)

        await asyncio.to_thread(read_in_a_job)

    async def _read_in_own_thread(self):
        def read():
            with weights.reading() as number, self._unchanged(number):
                time.sleep(READ_SECONDS)

        await asyncio.wrap_future(self._own_thread.submit(read))

    @contextlib.contextmanager
    def _unchanged(self, number):
        before = self._version_in(GRID), number
        yield
        if (after := (self._version_in(GRID), weights.version())) != before:
            raise WrongValue(f"weights changed under a reader, from {before} to {after}")

    def _version_in(self, elements):
        version = self.tensors["a"][0, 0] - self.places[0, 0]
        expected = self.places[elements] + version
        if not all(np.array_equal(tensor[elements], expected) for tensor in self.tensors.values()):
            raise WrongValue(f"torn weights: not all are of version {version:g}")
        named, pushes_since = divmod(weights.version(), NAMED)
        if version < named or (version > named and not pushes_since):
            raise WrongValue(f"misnamed weights: version {version:g} is held as {weights.version()}")
        return int(version)


async def _repeat(read):
    while True:
        with contextlib.suppress(weights.Incomplete):
            await read()
        await asyncio.sleep(READ_SECONDS / 4)
