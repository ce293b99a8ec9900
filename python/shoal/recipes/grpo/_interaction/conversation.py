"""The turns of an episode with tools: the policy replies, its calls are run, and it sees their results."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from shoal import rollouts
from shoal.recipes._console import warn
from shoal.recipes.grpo._data.problem import Message, Problem
from shoal.recipes.grpo._interaction.result import Failure, Text

_MISHAPS = {"errors": "failed", "timeouts": "timed out", "crashes": "crashed"}
_told: set[tuple[str | None, str]] = set()


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


Caller: TypeAlias = Callable[[list[Call]], Awaitable[Sequence[Text | Failure]]]


async def converse(
    chat: rollouts.Chat,
    problem: Problem,
    run: Caller,
    observation: str = "",
    is_done: Callable[[], bool] = lambda: False,
) -> list[Message]:
    """Gives the messages after the prompt. An episode that runs out of tokens can still be rewarded."""
    messages = problem.opening(observation)
    start = len(messages)
    try:
        while True:
            messages.append(reply := await chat.reply(messages, problem.tools))
            calls = [
                Call(one["function"]["name"], one["function"]["arguments"])
                for one in reply.get("tool_calls", ())
            ]
            if not calls:
                break
            for call, result in zip(calls, await run(calls), strict=True):
                _note(call.name, result, chat, problem)
                content = result.content if isinstance(result, Text) else str({"error": result.message})
                messages.append({"role": "tool", "name": call.name, "content": content})
            if is_done():
                break
    except rollouts.OutOfTokens:
        if len(messages) == start:  # what the environment said left no room for any reply
            raise
    return messages[start:]


def in_order(run: Callable[[Call], Awaitable[Text | Failure]]) -> Caller:
    """For calls of which one may need what an earlier one did."""

    async def run_each(calls: list[Call]) -> list[Text | Failure]:
        return [await run(call) for call in calls]

    return run_each


def _note(name: str, result: Text | Failure, chat: rollouts.Chat, problem: Problem) -> None:
    counts = chat.episode.counts
    counts["tool_calls"] += 1
    if isinstance(result, Failure):
        counts[f"tool_{result.kind}"] += 1
        if any(tool["function"]["name"] == name for tool in problem.tools or ()):
            _tell_once(name, result.kind, f"The tool {name} {_MISHAPS[result.kind]}", result.cause)
        else:  # a model makes up any number of names
            _tell_once(None, result.kind, "The model called a tool that there is not", result.cause)
    elif result.is_cut:
        counts["tool_outputs_cut"] += 1
        detail = "Have it return less, or raise --max-new-tokens"
        _tell_once(name, "cut", f"The tool {name} gave more text than an episode has room for", detail)


def _tell_once(name: str | None, kind: str, what: str, detail: str) -> None:
    if (name, kind) not in _told:
        _told.add((name, kind))
        warn(f"{what}; from now on this is only counted. {detail}")
