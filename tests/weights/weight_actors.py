"""Actors that hold weights. Nothing here loads torch."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from weight_values import POISON, VERSIONS, fill, model, poison, values, version_of

import shoal
from shoal import weights


class Store:
    def __init__(self):
        self.tensors = {}

    def weights(self):
        return self.tensors

    def load(self, make, *args):
        self.tensors = make(*args)

    def fill(self, version):
        fill(self.tensors, version)

    def version(self):
        return version_of(self.tensors)

    def read(self):
        return {name: tensor.tolist() for name, tensor in self.tensors.items()}

    def run(self, function, *args):
        return function(self, *args)


class AsyncStore(Store):
    def __init__(self):
        self.tensors = model(POISON)
        self.gate = asyncio.Event()

    async def open_gate(self):
        self.gate.set()

    async def run_after_gate(self, function):
        await self.gate.wait()
        self.gate.clear()
        return function(self)


class Reader(AsyncStore):
    def __init__(self):
        super().__init__()
        self.threads = ThreadPoolExecutor(10)

    async def start(self, work):
        self.task = asyncio.create_task(work(self))
        await asyncio.sleep(0)

    async def tokens(self, count):
        async with weights.reading() as version:
            for _ in range(count):
                yield version, self.version()

    def plain_tokens(self):
        with weights.reading() as version:
            yield version

    async def outcome(self):
        return await self.task


class Pausing(AsyncStore):
    """Its one generation is in flight until a pause waits for it."""

    def __init__(self):
        super().__init__()
        self.log = []
        self.generated = asyncio.Event()

    async def generate(self):
        first = self.version()
        await self.gate.wait()
        self.generated.set()
        return [first, self.version()]

    async def pause(self):
        self.gate.set()
        await self.generated.wait()
        self.log.append("paused")

    def resume(self, version):
        self.log.append((version, self.version()))


class Model:
    """A trainer, each of whose steps adds 100 to the version of its values, or a sampler."""

    def __init__(self, halves=False):
        start = shoal.context().rank % 2 * 2
        self.own = slice(start, start + 2) if halves else slice(0, 4)
        self.w, self.version, self.steps = poison(4)[self.own], 0, 0

    def weights(self):
        return {"w": self.w if len(self.w) == 4 else weights.Shard(self.w, (4,), (self.own.start,))}

    def train(self):
        self.steps += 1
        self.w[:] = values(4, 100 * self.steps)[self.own]

    def note(self, version):
        self.version = version

    def alter(self, version):
        self.w[:] = (self.w + 100) % VERSIONS
        self.note(version)

    def serve(self):
        """The channel's version, and that of the values."""
        if (self.w == POISON).all():
            return self.version, POISON
        first, *others = np.unique((self.w - values(4, 0)[self.own]) % VERSIONS)
        return self.version, "torn" if others or POISON in self.w else first

    async def serve_for_ever(self):
        await asyncio.Event().wait()

    def wait_for(self, pipe):
        pipe.read_text()

    def crash(self):
        os._exit(1)

    def connect(self, source, target):
        self.channel = connect(source, target)
        self.channel.push().result()


def connect(source, target, after=Model.note):
    return weights.connect(source, Model.weights, target, Model.weights, after=after)
