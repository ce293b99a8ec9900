"""For `--tools`."""

import asyncio
import os

from mishaps import suffer

_meeting = asyncio.Barrier(3)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def fail(how):
    suffer(how)


def echo(value, times=None):
    return value * times if times else value


def pid():
    return os.getpid()


async def meet():
    await _meeting.wait()
    return "met"


async def nap(seconds):
    await asyncio.sleep(seconds)
    return "rested"


async def fail_async(how):
    await asyncio.sleep(0.05)  # so that others have begun beside it
    suffer(how)


def turns(completions, **_):
    return [float(len(messages)) for messages in completions]


PLAIN = [add, fail, echo, pid]
MIXED = [add, fail, meet, nap, fail_async]
