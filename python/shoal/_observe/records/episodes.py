"""The episodes that a program logs, cut to size. docs/run-folder.md gives the format."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NotRequired, TypedDict

from . import schema
from .figures import finite
from .journal import Journal, spread

_MOST_MESSAGES = 200
_MOST_ITEMS = 32  # of tool calls in a message, of versions, and of details
_MOST_CHARACTERS = 48_000  # in all texts of an episode
_LONGEST_DETAIL = 4000
_LONGEST_WORD = 100
_FEWEST_OLD_STEPS = 32
_STEP = re.compile(rb'\{"step":(\d{1,19}),')


class ToolCall(TypedDict):
    name: str
    arguments: str


class Message(TypedDict):
    role: str
    content: str
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    versions: NotRequired[list[int]]
    tokens: NotRequired[int]


class Episode(TypedDict):
    step: int
    monotonic_ns: int
    reward: float | None
    ending: str | None
    details: dict[str, Any]
    messages: list[Message]


def episode_in(line: bytes) -> Episode | None:
    """None if it is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        episode: Episode = json.loads(
            line, parse_constant=lambda _: None, parse_float=lambda text: finite(float(text))
        )
        schema.check(episode, Episode)
        return episode
    return None


def kept_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A model may have written any part of them, so what is odd becomes text, and nothing is refused."""
    if (extra := len(messages) - _MOST_MESSAGES) > 0:
        gap = {"role": "gap", "content": f"{extra:,} messages were left out"}
        messages = [*messages[: _MOST_MESSAGES // 2], gap, *messages[-_MOST_MESSAGES // 2 :]]
    kept = list(map(_message, messages))
    texts: list[tuple[Any, str]] = [
        (one, key) for one in kept for key in ("content", "reasoning") if key in one
    ]
    texts += [(call, "arguments") for one in kept for call in one.get("tool_calls", ())]
    # The short ones stay whole, and the long ones share what is left.
    room = _MOST_CHARACTERS
    for done, (holder, key) in enumerate(sorted(texts, key=lambda text: len(text[0][text[1]]))):
        share = room // (len(texts) - done)
        room -= min(share, len(holder[key]))
        holder[key] = cut(holder[key], share)
    return kept


def kept_details(details: Mapping[Any, Any], *, is_inner: bool = False) -> dict[str, Any]:
    """Numbers, texts, and one level of tables of those."""
    kept: dict[str, Any] = {}
    for key, value in islice(details.items(), _MOST_ITEMS):
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, Mapping) and not is_inner:
            value = kept_details(value, is_inner=True)
        elif not (value is None or (type(value) in (bool, int, float) and -math.inf < value < 2**53)):
            value = cut(_text(value), _LONGEST_WORD if is_inner else _LONGEST_DETAIL)
        kept[word(key)] = value
    return kept


def word(value: object) -> str:
    return cut(_text(value), _LONGEST_WORD)


def cut(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[len(text) - half :]}"


def _message(given: Mapping[str, Any]) -> Message:
    content = given.get("content")
    blocks = content if isinstance(content, list) else [content]
    message = Message(role=word(given.get("role")), content="\n".join(map(_block, blocks)))
    if given.get("name"):
        message["name"] = word(given["name"])
    if reasoning := given.get("reasoning_content") or given.get("reasoning") or given.get("thinking"):
        message["reasoning"] = _text(reasoning)
    if calls := given.get("tool_calls"):
        message["tool_calls"] = list(map(_call, calls[:_MOST_ITEMS] if isinstance(calls, list) else [calls]))
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        message["versions"] = spread(sorted(set(map(int, given["versions"]))), _MOST_ITEMS)
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        message["tokens"] = int(given["tokens"])
    return message


def _block(block: object) -> str:
    if isinstance(block, Mapping) and "type" in block:
        return _text(block["text"]) if "text" in block else f"[{word(block['type'])}]"
    return _text(block)


def _call(call: Any) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return ToolCall(name="", arguments=_text(function))
    return ToolCall(name=word(function.get("name")), arguments=_text(function.get("arguments")))


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return str(value or "")
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        return f"[a {type(value).__name__}]"


def _thin(lines: list[bytes], room: int) -> list[bytes]:
    """Half of the room is for the latest, and half for a few of each of some steps from the whole run."""
    recent = list(_within(lines[::-1], room // 2))[::-1]
    older: dict[int, list[bytes]] = {}
    for line in lines[: len(lines) - len(recent)]:
        if found := _STEP.match(line):
            older.setdefault(int(found[1]), []).append(line)
    older = {step: list(_within(some, room // 2 // _FEWEST_OLD_STEPS)) for step, some in older.items()}
    steps = sorted(older)
    while sum(len(line) for step in steps for line in older[step]) > room // 2 and len(steps) > 3:
        steps = spread(steps, len(steps) - 1)
    return [line for step in steps for line in older[step]] + recent


def _within(lines: list[bytes], room: int) -> Iterator[bytes]:
    """The first, and as many more as fit."""
    for place, line in enumerate(lines):
        room -= len(line)
        if place and room < 0:
            return
        yield line


EPISODES = Journal("episodes", 16 << 20, _thin)
