"""For `--environment`."""

import asyncio
import sqlite3
import uuid

from mishaps import suffer


class Tally:
    def __init__(self):
        self.name, self.episodes = uuid.uuid4().hex, 0
        self.database = sqlite3.connect(":memory:")  # which keeps to one thread, and cannot be pickled

    def reset(self, start=0, in_reset=None, in_reward=None, says=None, **row):
        suffer(in_reset)
        self.total, self.in_reward, self.columns = start, in_reward, sorted(row)
        self.episodes += 1
        return says

    def add(self, amount):
        [(self.total,)] = self.database.execute("select ? + ?", (self.total, amount))
        return self.total

    async def nap(self, seconds):
        await asyncio.sleep(seconds)

    def fail(self, how, marker=None):
        suffer(how, marker)

    def describe(self):
        return f"{self.name} {self.episodes} {self.columns}"

    def get_reward(self):
        suffer(self.in_reward)
        return "much" if self.in_reward == "text" else self.total

    def _doubled(self):
        return 2 * self.total


class Quiz:
    def reset(self, **row):
        self.columns = sorted(row)

    def ask(self):
        return self.columns

    async def get_reward(self):
        return 0.25


def doubled(environments, prompts, **_):
    return [one._doubled() + prompt.count("!") for one, prompt in zip(environments, prompts, strict=True)]


def is_done(environments, **_):
    """Of an OpenEnv session."""
    return [one.done for one in environments]


BOTH = {"tally": Tally, "quiz": Quiz}
