"""Actors and helpers for pushes into pools."""

import asyncio
import os
import signal

from weight_values import POISON, fill, model, version_of

import shoal
from shoal import weights


class Holder:
    def __init__(self, size=6, start=None):
        self.tensors, self.log, self.go_on = model(POISON, shape=size, dtype="uint8"), [], asyncio.Event()
        if start:
            start()

    def weights(self):
        return self.tensors

    def fill(self, version):
        fill(self.tensors, version)

    def state(self):
        """The version that it is told it has, and the one that its elements have."""
        return weights.version(), version_of(self.tensors)

    def run(self, function, *args):
        return function(self, *args)

    async def run_async(self, function, *args):
        return await function(self, *args)

    async def read_until_told(self):
        async with weights.reading():
            before = self.state()
            await self.go_on.wait()
            return before, self.state()

    async def tell(self):
        self.go_on.set()


class Fed:
    """A trainer, and a pool that it pushes into."""

    def __init__(self, trainer, pool, **options):
        self.trainer, self.pool = trainer, pool
        self.channel = weights.connect(trainer, "weights", pool, "weights", **options)

    def push(self, version):
        self.trainer.all("fill")(version)
        return self.channel.push().result()

    def states(self):
        return self.pool.all("state")().result()

    def pids(self):
        return self.pool.all("run")(lambda _: os.getpid()).result()

    def key_of(self, index):
        """A key that is bound to that member."""
        for key in range(1000):
            if self.pool.call("run", key=key)(lambda _: shoal.context().rank).result() == index:
                return key
        raise AssertionError(f"member {index} takes no calls")


def signal_in_next_transfer(holder, number):
    """It gets the signal once the first of its weights has changed."""
    from shoal.weights._transport.native import Receiving

    def move_until(mover, end, threads):
        del Receiving._move_until
        first = int(holder.tensors["w"][0])
        while holder.tensors["w"][0] == first:
            mover._core.move(end, 1, 0.0001)
        assert version_of({"w": holder.tensors["w"]}) == "torn" or number == signal.SIGKILL
        os.kill(os.getpid(), number)
        mover._move_until(end, threads)

    Receiving._move_until = move_until
