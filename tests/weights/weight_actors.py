"""Actors that hold weights. Nothing here loads torch."""

import asyncio

import numpy as np


class Store:
    def __init__(self):
        self.tensors = {}

    def weights(self):
        return self.tensors

    def load(self, make):
        self.tensors = make()

    def fill(self, value):
        for tensor in self.tensors.values():
            tensor[...] = value

    def read(self):
        return {name: tensor.tolist() for name, tensor in self.tensors.items()}

    def run(self, function, *args):
        return function(self, *args)


class AsyncStore(Store):
    def __init__(self):
        self.tensors = {"w": np.zeros(1)}
        self.gate = asyncio.Event()

    async def open_gate(self):
        self.gate.set()

    async def run_after_gate(self, function):
        await self.gate.wait()
        self.gate.clear()
        return function(self)


class Pausing(AsyncStore):
    """Its one generation is in flight until a pause waits for it."""

    def __init__(self):
        super().__init__()
        self.log = []
        self.generated = asyncio.Event()

    async def generate(self):
        first = self.tensors["w"][0]
        await self.gate.wait()
        self.generated.set()
        return [first, self.tensors["w"][0]]

    async def pause(self):
        self.gate.set()
        await self.generated.wait()
        self.log.append("paused")

    def resume(self, version):
        self.log.append((version, self.tensors["w"][0]))
