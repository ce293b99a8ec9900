import asyncio
import os
import time

import shoal


class Member:
    def __init__(self, start=None):
        self.log, self.open, self.most_open = [], 0, 0
        if start:
            start()

    def run(self, function, *args):
        return function(*args)

    async def run_async(self, function, *args):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await function(*args)
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise
        finally:
            self.open -= 1

    def note(self, entry):
        self.log.append(entry)
        return os.getpid()

    def get(self, name):
        return getattr(self, name)

    def count(self, end):
        yield from range(end)


def rank():
    return shoal.context().rank


def mark(file):
    with open(file, "a") as marks:
        marks.write(f"{os.getpid()}\n")


def hang(file):
    mark(file)
    time.sleep(1000)


async def hang_async(file):
    mark(file)
    await asyncio.sleep(1000)


def pids_in(file, count=1):
    """Once that many processes have marked it."""
    until(lambda: file.exists() and file.read_text().count("\n") >= count)
    return list(map(int, file.read_text().split()))


def until(condition):
    while not condition():
        time.sleep(0.002)
