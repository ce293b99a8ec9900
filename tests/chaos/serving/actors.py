"""The members of the pools under test. Each writes a call down before it does anything else."""

import asyncio
import contextlib
import os
import random
import socket
import time

import numpy as np

import shoal
from shoal import weights

from . import traffic


class Model:
    """Whole weights have one value in every element, their stamp."""

    def __init__(self, ledger, name):
        self.ledger, self._name, self._born = ledger, name, time.monotonic()
        self.tensors = {"large": np.zeros(1 << 17, np.int64), "small": np.zeros(8, np.int64)}
        ledger.write("born", name, socket.gethostname(), os.getpid())
        time.sleep(0.01)  # a start in which to be killed

    def weights(self):
        return self.tensors

    def stamp(self):
        return int(self.tensors["small"][0])

    def step(self, stamp):
        for tensor in self.tensors.values():
            tensor[:] = stamp


class Member(Model):
    def __init__(self, ledger, pool):
        super().__init__(ledger, pool)
        self._place = shoal.context().coords["tp"]

    def version(self):
        return weights.version()

    def pid(self):
        return os.getpid()

    def echo(self, call, value, seconds=0):
        self._note(call)
        with weights.reading() as version:
            self._note_weights(version, self._stamps())
        time.sleep(seconds)
        return call, value

    async def echo_async(self, call, value, seconds=0):
        self._note(call)
        async with weights.reading() as version:
            stamps = self._stamps()
            await asyncio.sleep(0.001)
            self._note_weights(version, stamps | self._stamps())
        await asyncio.sleep(seconds)
        return call, value

    def count(self, call, end):
        self._note(call)
        yield from range(end)

    async def count_async(self, call, end):
        for number in self.count(call, end):
            yield number
            await asyncio.sleep(0)

    def crash(self, call, place):
        """Its other ranks hang, as in a collective."""
        self._note(call)
        if self._place >= place:
            os._exit(3)
        time.sleep(3600)

    async def ignore_cancels(self, call):
        self._note(call)
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(3600)

    async def hang_while_alive(self, call, caller):
        """A dead caller's calls go on, and its member could never leave. A living one must cancel this."""
        self._note(call)
        while os.path.exists(f"/proc/{caller}/exe"):
            await asyncio.sleep(0.05)

    def read(self, call, items):
        self._note(call)
        traffic.note_taken(self.ledger, call, items)

    def _stamps(self):
        return {*self.tensors["large"][::4099].tolist(), *self.tensors["small"].tolist()}

    def _note_weights(self, version, stamps):
        self.ledger.write("served", self._name, os.getpid(), self._born, version, sorted(stamps))

    def _note(self, call):
        self.ledger.write("ran", call, self._place, os.getpid())


class Client(Member):
    """It makes the driver's traffic too, so that callers, producers and takers can be killed."""

    def __init__(self, ledger, pool, pools, queue):
        super().__init__(ledger, pool)
        self.pools, self.queue, self.sessions = pools, queue, {}

    def exchange(self, call, name):
        self._note(call)
        getattr(traffic, name)(self, random.Random(call))

    async def await_for_ever(self, call):
        self._note(call)
        unread = self.queue.take(2)
        await self.pools["async"].call("hang_while_alive")(traffic.new_name(), os.getpid())
        return unread

    def run(self, call, function):
        self._note(call)
        return self.call(function)

    def call(self, function):
        return function(self)
