"""Actors for the call tests. Workers import this module, so it imports little."""

import fcntl
import os
import time

import shoal


class Gate:
    """Holds workers until the test opens it, and tells the test who has arrived."""

    def __init__(self, folder):
        self.folder = str(folder)
        self._lock = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def open(self):
        self.mark("open")
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None

    def mark(self, name):
        open(os.path.join(self.folder, name), "w").close()

    def has(self, name):
        return os.path.exists(os.path.join(self.folder, name))

    def wait_for(self, name):
        while not self.has(name):
            time.sleep(0.002)

    def hold(self):
        self.mark(f"arrived-{rank()}")
        # Not by polling, so that the doctor finds every rank at the same line.
        lock = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.close(lock)

    def wait_for_ranks(self, *ranks):
        for one in ranks:
            self.wait_for(f"arrived-{one}")


def rank():
    return int(os.environ["RANK"])


class Plain:
    def __init__(self, /, *args, **kwargs):
        self.given = args, kwargs
        self.log = []

    def constructed_with(self):
        return self.given

    def echo(self, /, *args, **kwargs):
        return args, kwargs

    def rank(self):
        return rank()

    def context(self):
        return shoal.context()

    def note(self, entry):
        self.log.append(entry)
        return entry

    def take_log(self):
        log, self.log = self.log, []
        return log

    def hold(self, gate):
        gate.hold()
        return rank()

    def run(self, function, *args):
        return function(*args)

    def count(self, limit, gate=None):
        try:
            for number in range(limit):
                self.log.append(number)
                yield number
        finally:
            if gate:
                gate.mark(f"closed-{rank()}")

    def generate(self, generator, *args):
        yield from generator(*args)


class Async(Plain):
    def __init__(self):
        import asyncio

        super().__init__()
        self.loop = asyncio.get_event_loop()
        self.released = asyncio.Event()
        self.waiting = 0

    async def wait(self, value):
        self.waiting += 1
        await self.released.wait()
        self.waiting -= 1
        return value

    async def release(self):
        self.released.set()
        self.released.clear()
        return self.waiting

    async def note_async(self, entry):
        return self.note(entry)

    async def run_async(self, function, *args):
        return await function(self, *args)

    async def count_async(self, limit, gate=None):
        for number in self.count(limit, gate):
            yield number

    async def generate_async(self, generator, *args):
        async for item in generator(self, *args):
            yield item
