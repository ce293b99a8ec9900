"""An episode's turns as messages, to find the one that a chat goes on from."""

import copy
from typing import NamedTuple

from shoal.rollouts._episode import Message, Trace
from shoal.rollouts._messages.forms import echoes
from shoal.rollouts._messages.replies import Written


class Turn(NamedTuple):
    messages: list[Message]  # with the reply as the last
    tools: str
    trace: Trace
    end: int  # in the trace, which later turns extend
    stop: int | None


class History:
    def __init__(self) -> None:
        self._turns: list[Turn] = []

    def before(self, messages: list[Message], tools: str) -> Turn | None:
        """The longest turn with which they begin, and of equal ones the latest."""
        for turn in reversed(sorted(self._turns, key=lambda turn: len(turn.messages))):  # noqa: C413  (for ties)
            fits = turn.tools == tools and len(turn.messages) <= len(messages)
            if fits and all(map(echoes, messages, turn.messages)):
                return turn
        return None

    def add(
        self,
        before: Turn | None,
        added: list[Message],
        tools: str,
        reply: Message,
        written: Written,
        trace: Trace,
    ) -> list[Message]:
        """The whole chat, in which the policy's replies say what made them."""
        completion = written.completion
        notes = {"versions": sorted(set(completion.versions)), "tokens": len(completion.tokens)}
        earlier = [*before.messages, *added] if before else [self._noted(one) for one in added]
        messages = [*earlier, copy.deepcopy(reply) | notes]
        self._turns.append(Turn(messages, tools, trace, len(trace.tokens), written.stop))
        return list(messages)

    def _noted(self, message: Message) -> Message:
        """The policy's own reply, if a rewritten history kept it. An example in the first prompt is not."""
        if message["role"] != "assistant" or not self._turns:
            return message
        if any(echoes(message, example) for example in self._turns[0].messages[:-1]):
            return message
        replies = (turn.messages[-1] for turn in reversed(self._turns))
        return next((reply for reply in replies if echoes(message, reply)), message)
