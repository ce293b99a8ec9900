"""Figures and episodes that the user logs, for the dashboard."""

import math
import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex

from shoal._observe.records import episodes
from shoal._observe.records.delivery import deliver, warn_once
from shoal._observe.records.figures import FIGURES, LAST_STEP, MOST_CURVES, finite
from shoal._runtime import runtimes

from . import state

_LONGEST_NAME = 200
_LARGEST_REWARD = 1e18


def log(step: SupportsIndex, **figures: SupportsFloat | None) -> None:
    """Records figures of a step, which the dashboard draws as curves: `shoal.log(7, reward=0.4, loss=loss)`.

    It works in the driver and in workers, and does nothing outside a run. A step that goes back, as after a
    return to a checkpoint, replaces the later points.

    Args:
        step: A whole number, from 0.
        figures: Numbers, or arrays or tensors of one element. None is left out. Curves whose names agree up
            to a slash, as in `**{"reward/exact": 1}`, are drawn together.
    """
    record = {"step": _checked_step(step), "by": _rank()}
    numbers = {
        name[:_LONGEST_NAME]: finite(_checked_number(f"figure {name!r}", value))
        for name, value in figures.items()
        if value is not None
    }
    if numbers and (joined := runtimes()):
        names = joined[0].figure_names
        if len(names) <= MOST_CURVES:
            names.update(numbers)
        if len(names) > MOST_CURVES:
            warn_once(f"a run keeps curves for {MOST_CURVES} names of figures, so later names are left out")
        deliver(joined[0].folder, FIGURES, record | {"figures": numbers})


def log_episode(
    step: SupportsIndex,
    messages: Sequence[Mapping[str, Any]],
    *,
    reward: SupportsFloat | None = None,
    ending: str | None = None,
    **details: object,
) -> None:
    """Records an episode for the dashboard's viewer. A few a step are enough. It works wherever `log` does.

    Args:
        step: The one that it belongs to.
        messages: Its chat: dicts with a `role`, and `content`, `tool_calls` or `name`. The policy's may have
            the `versions` of the weights that sampled them, and their number of `tokens`. Long texts are cut.
        reward: What it earned, if it was scored.
        ending: Why it ended, such as "stop" or "timeout".
        details: Anything else to show with it, such as `split="held_out"`, `error`, `group` or `seconds`.
    """
    record: dict[str, Any] = {"step": _checked_step(step)}
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not all(map(_is_message, messages)):
        example = "[{'role': 'user', 'content': 'Hi'}]"
        raise TypeError(f"messages is a list of dicts with roles, as {example}, not {reprlib.repr(messages)}")
    if not isinstance(ending, str | None):
        raise TypeError(f"ending is a string such as 'stop', not {reprlib.repr(ending)}")
    score = None if reward is None else _checked_number("reward", reward)
    if score is not None and not abs(score) < _LARGEST_REWARD:
        score, details = None, {"reward": str(score)} | details
    if joined := runtimes():
        record |= {"reward": score, "ending": ending and episodes.word(ending)}
        record |= {"details": episodes.kept_details(details), "messages": episodes.kept_messages(messages)}
        deliver(joined[0].folder, episodes.EPISODES, record)


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message


def _rank() -> str:
    """Which outlives a restart, as the process does not."""
    place = state.acting().place
    return f"{place['mesh']}[{place['rank']}]" if place else ""


def _checked_step(step: Any) -> int:
    try:
        number = operator.index(int(step) if isinstance(step, float) and step.is_integer() else step)
    except TypeError:
        raise TypeError(f"the step comes first, and is a whole number, not {reprlib.repr(step)}") from None
    if not 0 <= number <= LAST_STEP:
        raise ValueError(f"a step is from 0 to 2**53, not {reprlib.repr(step)}")
    return number


def _checked_number(what: str, value: Any) -> float:
    if hasattr(value, "shape") and hasattr(value, "item"):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"{what} is one number, not an array of shape {tuple(value.shape)}. Log its mean."
            )
        value = value.item()
    if not hasattr(value, "__float__"):
        advice = " Give each of its numbers a name, such as 'loss/policy'." * isinstance(value, Mapping)
        raise TypeError(f"{what} is a number, not {reprlib.repr(value)}.{advice}")
    try:
        return float(value)
    except OverflowError:
        return math.inf
