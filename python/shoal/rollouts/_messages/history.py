"""An episode's turns as messages, to find the one that a chat goes on from."""

import bisect
import copy
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from shoal.rollouts._episode import Message, Trace
from shoal.rollouts._messages.forms import echoes, normal_messages
from shoal.rollouts._messages.replies import Written

T = TypeVar("T")

_MOST_RECENT = 4  # turns whose messages need not be read again, for agents that hold several chats


class Turn(NamedTuple):
    messages: list[Message]  # with the reply as the last
    tools: str
    trace: Trace
    end: int  # in the trace, which later turns extend
    stop: int | None

    def followed_by(self, tokens: list[int]) -> list[int]:
        joined = self.trace.tokens[: self.end]
        joined += tokens  # in place, since a copy of a long chat costs as much as the rest of the turn
        return joined


class Asked(NamedTuple):
    """A turn's messages, of which the caller can change none."""

    messages: list[Message]
    as_given: list[Any] | None  # unless they are more than plain data
    before: Turn | None  # the longest turn with which they begin, and of equal ones the latest

    @property
    def added(self) -> list[Message]:
        return self.messages[len(self.before.messages) :] if self.before else self.messages

    def leads_to(self, given: Sequence[Any]) -> bool:
        own = self.as_given
        return own is not None and isinstance(given, list) and given[: len(own)] == own


class History:
    def __init__(self) -> None:
        self._turns: list[Turn] = []
        self._by_length: list[Turn] = []
        self._recent: deque[tuple[Asked, Turn]] = deque(maxlen=_MOST_RECENT)  # the latest first

    def read(self, given: Sequence[Any], tools: str) -> Asked:
        """Messages that a recent turn was given too are only compared, which costs far less than reading."""
        known, its_turn = next(
            (pair for pair in self._recent if pair[0].leads_to(given)), (Asked([], [], None), None)
        )
        count = len(known.messages)
        messages = known.messages + _copied(normal_messages(given, known.messages))
        rest = _plain_copy(list(given[count:]))
        as_given = None if rest is None else (known.as_given or []) + rest
        for turn in reversed(self._by_length):
            if turn.tools == tools and len(turn.messages) <= len(messages):
                pair = (
                    (messages[count:], turn.messages[count:])
                    if turn is its_turn
                    else (messages, turn.messages)
                )
                if all(map(echoes, *pair)):
                    return Asked(messages, as_given, turn)
        return Asked(messages, as_given, None)

    def add(self, asked: Asked, tools: str, reply: Message, written: Written, trace: Trace) -> list[Message]:
        """The whole chat, in which the policy's replies say what made them."""
        completion = written.completion
        notes = {"versions": sorted(set(completion.versions)), "tokens": len(completion.tokens)}
        messages = (
            asked.before.messages + asked.added if asked.before else list(map(self._noted, asked.added))
        )
        messages.append(_copied(reply) | notes)
        self._turns.append(turn := Turn(messages, tools, trace, len(trace.tokens), written.stop))
        bisect.insort(self._by_length, turn, key=lambda one: len(one.messages))
        self._recent.appendleft((asked, turn))
        return list(messages)

    def _noted(self, message: Message) -> Message:
        """The policy's own reply, if a rewritten history kept it. An example in the first prompt is not."""
        if message["role"] != "assistant" or not self._turns:
            return message
        if any(echoes(message, example) for example in self._turns[0].messages[:-1]):
            return message
        replies = (turn.messages[-1] for turn in reversed(self._turns))
        return next((reply for reply in replies if echoes(message, reply)), message)


def _copied(value: T) -> T:
    plain = _plain_copy(value)
    return copy.deepcopy(value) if plain is None else plain


def _plain_copy(value: Any) -> Any:
    """None unless it is all JSON's types. Texts are shared, so that comparing them again costs nothing."""
    try:
        return _json_copy(value)
    except (TypeError, RecursionError):
        return None


def _json_copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) is str else _json_copy(item) for key, item in value.items()}
    if kind is list:
        return list(map(_json_copy, value))
    if value is None or kind in (str, int, float, bool):
        return value
    raise TypeError
