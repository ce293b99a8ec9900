"""Compares the log-probabilities of the recipe's trainer with a real sampler's, token by token."""

import asyncio
import dataclasses

import torch
from rollouts.scripted import ASKED, add

from shoal import weights
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._training.batch import batch_to_score
from shoal.recipes.grpo._training.trainer import Trainer
from shoal.rollouts import Policy

OPTIONS = Options(dtype="float32", lr=0.01, temperature=0.6)
ROUNDING = 1e-4


class Watched(Trainer):
    def largest_gap(self, group):
        """Makes a step on it. The gap is that of the values which the step's loss is given."""
        self._gaps = []
        batch = batch_to_score([group])
        batch.advantages[:] = range(len(group))
        self.step(batch)
        assert sum(map(len, self._gaps)) == sum(episode.length for episode in group)
        return torch.cat(self._gaps).abs().max().item()

    def _learn(self, batch, part, new, old):
        self._gaps.append((old - part.log_probs("sampler", self.device))[part.real])
        return super()._learn(batch, part, new, old)


async def with_a_tool_and_a_summary(chat):
    messages = [ASKED | {"content": f"Copy {chat.copy} asks"}]
    messages.append(await chat.reply(messages, [add], max_tokens=12))
    messages.append({"role": "tool", "name": "add", "content": "3"})
    await chat.reply(messages, [add], max_tokens=10)
    await chat.reply([messages[0], {"role": "user", "content": "It was 3"}], [add], max_tokens=8)


def through_a_channel(trainer, samplers):
    channel = weights.connect(trainer, "weights", samplers, "weights")
    return lambda: channel.push().result()


def check_ratio(spawn, start, samplers, connect=through_a_channel, **changes):
    """With a new trainer from `spawn`, before and after its steps. `connect` gives the function to push."""
    options = dataclasses.replace(OPTIONS, **changes)
    trainer = spawn(start, options)
    push = connect(trainer, samplers)
    policy = Policy(samplers, start.tokenizer(), temperature=options.temperature, top_p=options.top_p)

    def gap():
        group = asyncio.run(policy.play(with_a_tool_and_a_summary, 4, seed=0))
        assert [(one.error, one.turns, len(one.traces)) for one in group] == [(None, 3, 2)] * 4
        return trainer.one(Watched.largest_gap)(group).result()

    push()
    at_first, without_a_push = gap(), gap()
    push()
    gaps = at_first, gap()  # of the same prompts, which the sampler's cache has seen
    print(f"{changes}: gaps of {gaps[0]:.1e} and {gaps[1]:.1e}; without a push, {without_a_push:.1e}")
    assert max(gaps) < ROUNDING < without_a_push / 100
    trainer.stop()
