"""The members of the pools under test. Each writes a call down before it does anything else."""

import asyncio
import contextlib
import os
import random
import socket
import time

import shoal

from . import traffic


class Member:
    def __init__(self, ledger, pool):
        self.ledger, self._place = ledger, shoal.context().coords.get("tp", 0)
        ledger.write("born", pool, socket.gethostname(), os.getpid())
        time.sleep(0.01)  # a start in which to be killed

    def pid(self):
        return os.getpid()

    def echo(self, call, value, seconds=0):
        self._note(call)
        time.sleep(seconds)
        return call, value

    async def echo_async(self, call, value, seconds=0):
        self._note(call)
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

    def read(self, call, items):
        self._note(call)
        traffic.note_taken(self.ledger, call, items)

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
        await self.pools["async"].call("echo_async")(traffic.new_name(), None, 3600)
        return unread

    def run(self, call, function):
        self._note(call)
        return self.call(function)

    def call(self, function):
        return function(self)
