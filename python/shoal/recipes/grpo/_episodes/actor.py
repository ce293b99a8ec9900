"""The episode pool's actor: it plays groups, has them scored, and puts them in the queue."""

import itertools
import time
from typing import Any, NamedTuple

import shoal
from shoal import rollouts
from shoal.recipes.grpo._data.problem import Message
from shoal.recipes.grpo._episodes.group import Assignment, Group, Receipt
from shoal.recipes.grpo._interaction import Outcome, ToolWorker, interaction_of
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards import reward_function
from shoal.recipes.grpo._rewards.reward_function import Completion
from shoal.recipes.grpo._rewards.reward_pool import RewardPool
from shoal.recipes.grpo._training.batch import is_truncated


class Vocabulary(NamedTuple):
    """From the driver, since a worker that loaded the tokenizer itself would import torch."""

    tokenizer: Any
    unshown: frozenset[int]  # tokens that a reward does not see
    max_context: int | None


class Episodes:
    def __init__(
        self,
        vocabulary: Vocabulary,
        options: Options,
        samplers: shoal.Pool[rollouts.Sampler],
        tools: shoal.Pool[ToolWorker] | None,
        rewards: RewardPool,
        queue: shoal.Queue[Group],
    ) -> None:
        self._vocabulary, self._rewards, self._queue = vocabulary, rewards, queue
        self._interaction = interaction_of(options, tools)
        self._policy = rollouts.Policy(
            samplers,
            vocabulary.tokenizer,
            max_new_tokens=options.max_new_tokens,
            max_context=vocabulary.max_context,
            max_turns=options.max_turns,
            timeout=options.episode_timeout if options.is_interactive else None,
            temperature=options.temperature,
            top_p=options.top_p,
            template_arguments=options.chat_template_kwargs,
        )

    async def play(self, ticket: int, assignment: Assignment) -> Receipt:
        outcomes = [Outcome()] * assignment.copies

        async def episode(chat: rollouts.Chat) -> float | None:
            outcomes[chat.copy] = outcome = await self._interaction.play(chat, assignment.problem)
            return outcome.reward

        episodes = await self._policy.play(
            episode, assignment.copies, seed=assignment.seed, cohort=assignment.cohort
        )
        self._interaction.raise_if_broken()
        completions = list(map(self._completion, episodes, outcomes))
        for one, outcome in zip(episodes, outcomes, strict=True):
            one.messages = one.messages + _last_results(outcome.messages or [])
        began = time.perf_counter()
        scores = await self._rewards.score(
            reward_function.Group(assignment.problem, completions, assignment.steps_done)
        )
        seconds = time.perf_counter() - began
        await self._queue.put(Group(ticket, episodes, [one.text for one in completions]))
        return Receipt(ticket, scores, seconds)

    def _completion(self, episode: rollouts.Episode, outcome: Outcome) -> Completion:
        tokens = [
            token
            for trace in episode.traces
            for token, is_sampled in zip(trace.tokens, trace.mask, strict=True)
            if is_sampled
        ]
        if episode.messages:
            text = episode.messages[-1]["content"]
        else:
            shown = [token for token in tokens if token not in self._vocabulary.unshown]
            text = self._vocabulary.tokenizer.decode(shown, skip_special_tokens=False)
        return Completion(
            text,
            tokens,
            is_truncated(episode),
            outcome.messages,
            outcome.environment,
            episode.reward,
            episode.error,
            outcome.observation,
        )


def _last_results(messages: list[Message]) -> list[Message]:
    """Those that no reply follows. The policy never saw them, and people who read the episode should."""
    return [*itertools.takewhile(lambda one: one["role"] == "tool", reversed(messages))][::-1]
