"""Plays episodes with real pools of tools and rewards, and a sampler that reads out its prompt."""

import asyncio
import contextlib
import json
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from scripted import END

import shoal
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.problem import Problem

USERS_CODE = Path(__file__).parent / "users_code"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Recital:
    """A script for `Scripted`. It gives the replies that the prompt lists, and so repeats after a restart."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer.backend_tokenizer  # which a worker loads without transformers

    def __call__(self, request):
        text = self._tokenizer.decode(request.prompt, skip_special_tokens=False)
        replies = json.loads(bytes.fromhex(re.search(r"Say (\w+)\.", text)[1]))
        turn = text.count("<|im_start|>assistant") - 1
        return self._tokenizer.encode((replies[turn] if turn < len(replies) else "Done.") + END).ids


def saying(*replies, **columns):
    """A problem to which the policy gives these replies, and then "Done."."""
    prompt = f"Say {json.dumps(replies).encode().hex()}."
    messages = [{"role": "user", "content": prompt}]
    return Problem(prompt, None, columns, messages=messages, row={"prompt": prompt, **columns})


class Played(NamedTuple):
    episode: object
    reward: float  # with those of --reward
    failure: str | None

    @property
    def results(self):
        return [one["content"] for one in self.episode.messages if one["role"] == "tool"]


class Player(contextlib.ExitStack):
    """A worker of the episode pool, in this process."""

    def __init__(self, cluster, samplers, tokenizer, tool="fail", **settings):
        """`tool` is the one that prompts show."""
        from shoal.recipes.grpo._episodes.actor import Episodes, Vocabulary
        from shoal.recipes.grpo._interaction import spawn_tools
        from shoal.recipes.grpo._rewards.reward import Reward
        from shoal.recipes.grpo._rewards.reward_pool import RewardPool

        super().__init__()
        options = Options(data=Path("unread.jsonl"), **settings)
        self.tools = spawn_tools(cluster, options, None)
        rewards = cluster.spawn(Reward)(options, {"rows": ["prompt"]}) if options.rewards else None
        self._queue = cluster.queue(uuid.uuid4().hex)
        vocabulary = Vocabulary(tokenizer, frozenset(), 8192)
        self._episodes = Episodes(
            vocabulary, options, samplers, self.tools, RewardPool(rewards, options), self._queue
        )
        self.callback(lambda: [mesh.stop() for mesh in (self.tools and shoal.find("tool"), rewards) if mesh])
        self.run = self.enter_context(asyncio.Runner()).run
        self.schemas = [{"type": "function", "function": {"name": tool}}]

    def __call__(self, *problems):
        """An episode for each, all at once."""
        return self.run(self.play(*problems))

    async def play(self, *problems):
        from shoal.recipes.grpo._episodes.group import Assignment

        assignments = [Assignment(replace(one, tools=self.schemas), 0, 1, 0, None, 0) for one in problems]
        receipts = await asyncio.gather(*map(self._episodes.play, range(len(problems)), assignments))
        groups = sorted(await self._queue.take(len(problems)))
        return [
            Played(
                group.episodes[0],
                scores.rewards.item(),
                (scores.failures | scores.episode_failures).get((0, 0)),
            )
            for group, scores in zip(groups, (one.scores for one in receipts), strict=True)
        ]
