"""Actors for the tests of policies, cohorts and schedules."""

import asyncio
import collections
import os

from shoal import rollouts, weights

# What a prompt's last token makes the sampler do.
HANG, CRASH, REFUSE, TORN_ONCE = range(1000, 1004)


class Echo(rollouts.Sampler):
    """Replies with its pid and the length of the prompt, and keeps a record."""

    def __init__(self):
        self.calls, self.open, self.was_torn = [], 0, False

    async def generate(self, requests, cohort=None):
        self.calls.append((cohort, requests))
        wishes = {request.prompt[-1] for request in requests}
        self.open += 1
        try:
            if CRASH in wishes:
                os._exit(1)
            if REFUSE in wishes:
                raise ValueError("the engine refuses")
            if TORN_ONCE in wishes and not self.was_torn:
                self.was_torn = True
                raise weights.Incomplete("a push failed part way")
            if HANG in wishes and not os.path.exists(os.environ["RELEASE"]):
                await asyncio.Event().wait()
        finally:
            self.open -= 1
        return [
            rollouts.Completion([os.getpid(), len(one.prompt)], [-0.5, -0.25], [0, 0], False)
            for one in requests
        ]

    async def read(self, name):
        return getattr(self, name)

    async def pid(self):
        return os.getpid()


class Gates:
    """Plays groups that end when they are told to."""

    def __init__(self):
        self.gates = collections.defaultdict(asyncio.Event)
        self.open = 0

    async def play(self, number, error=None):
        self.open += 1
        try:
            await self.gates[number].wait()
        finally:
            self.open -= 1
        if error:
            raise error
        return number

    async def finish(self, numbers):
        for number in numbers:
            self.gates[number].set()

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)
        return seconds

    async def count_open(self):
        return self.open

    async def crash(self):
        os._exit(1)


class Player:
    """Plays a group of which one episode is at the sampler, and the other has not got that far."""

    def __init__(self, samplers):
        self.policy = rollouts.Policy(samplers)

    async def play(self, last_token):
        async def episode(chat):
            if last_token == HANG and chat.copy:
                await asyncio.Event().wait()
            await chat.complete([last_token])

        return await self.policy.play(episode, 2, seed=0)
