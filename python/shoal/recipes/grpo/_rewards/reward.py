"""The reward pool's actor. It imports neither torch nor NumPy."""

import asyncio
import contextlib
import enum
import inspect
import json
import math
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias
from uuid import UUID

from shoal.recipes.grpo._data.answers import is_correct
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.admission import Admission
from shoal.recipes.grpo._rewards.reward_files import digests, load
from shoal.recipes.grpo._rewards.reward_function import Group, Log, RewardFunction


@dataclass(frozen=True)
class Failure:
    cause: str


class Verdict(NamedTuple):
    # For each completion, each reward's value: NaN where one does not apply, or is left to the other method.
    values: list[list[float] | Failure]
    log: Log


class Refusal(enum.Enum):
    NOT_THE_TAKER = enum.auto()
    BUSY = enum.auto()  # with or for a call that is to be alone


Answer: TypeAlias = Verdict | Failure | Refusal
# Whether a worker takes the call, by whether it has loaded what its rewards need.
Taker: TypeAlias = Literal["started", "unstarted", "any"]


class Reward:
    """Plain and async rewards have a method each, since a plain one may not run in an event loop."""

    def __init__(self, options: Options, columns: Mapping[str, Collection[str]]) -> None:
        """`columns` are the names that any row has, for each file."""
        self._options = options
        # For a plain function that returns a coroutine. Clients and locks get bound to its one loop.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        known = set(sys.modules)
        self._functions = {one: RewardFunction(one, load(one), options) for one in options.reward_functions}
        self._sources = digests(options.reward_functions, sys.modules.keys() - known)
        for function in self._functions.values():
            for file, names in columns.items():
                function.offer(names, file)
        self._async = [reward for reward, function in self._functions.items() if function.is_async]
        self._plain = [reward for reward in options.rewards if reward not in self._async]
        self._started: set[str] = set()
        self._admission = Admission()

    def sources(self) -> dict[str, str]:
        """A digest of each function's file, and of the files in its folder that it imported."""
        return self._sources

    def methods(self) -> list[str]:
        """Those that have rewards to give."""
        return ["score"] * bool(self._plain) + ["score_async"] * bool(self._async)

    def takes_environments(self) -> bool:
        return any(function.takes_environments for function in self._functions.values())

    async def reserve(self, ticket: UUID) -> bool:
        return self._admission.reserve(ticket)

    def score(self, group: Group, taker: Taker = "any", ticket: UUID | None = None) -> Answer:
        with self._refusal("score", taker, ticket) as refusal:
            if refusal:
                return refusal
            log = Log([{} for _ in group.completions])
            results = {reward: self._results(reward, group, log) for reward in self._plain}
            return self._verdict(group, results, log)

    async def score_async(self, group: Group, taker: Taker = "any", ticket: UUID | None = None) -> Answer:
        with self._refusal("score_async", taker, ticket) as refusal:
            if refusal:
                return refusal
            log = Log([{} for _ in group.completions])
            results = await asyncio.gather(*(self._awaited_results(one, group, log) for one in self._async))
            return self._verdict(group, dict(zip(self._async, results, strict=True)), log)

    @contextlib.contextmanager
    def _refusal(self, method: str, taker: Taker, ticket: UUID | None) -> Iterator[Refusal | None]:
        if taker not in ("any", "started" if method in self._started else "unstarted"):
            yield Refusal.NOT_THE_TAKER
            return
        # A start is on a completion that is known to do no harm.
        with contextlib.nullcontext(True) if taker == "unstarted" else self._admission(ticket) as may_run:
            yield None if may_run else Refusal.BUSY
        if may_run:
            self._started.add(method)

    def _results(self, reward: str, group: Group, log: Log) -> list[Any] | Failure:
        def outcome(arguments: dict[str, Any]) -> Any:
            try:
                result = self._functions[reward].call(**arguments)
                return self._runner.run(result) if inspect.iscoroutine(result) else result
            except BaseException as error:  # `sys.exit()` too
                return _failure(error)

        try:
            if reward not in self._functions:
                return self._built_in(reward, group)
            function = self._functions[reward]
            return _listed(function, list(map(outcome, function.arguments(group, log))))
        except BaseException as error:  # math-verify's time-out is no `Exception`
            return _failure(error)

    async def _awaited_results(self, reward: str, group: Group, log: Log) -> list[Any] | Failure:
        function = self._functions[reward]

        async def outcome(arguments: dict[str, Any]) -> Any:
            try:
                return await function.call(**arguments)
            except BaseException as error:  # at a deadline, `gather` is cancelled all the same
                return _failure(error)

        try:
            return _listed(function, await asyncio.gather(*map(outcome, function.arguments(group, log))))
        except Exception as error:
            return _failure(error)

    def _built_in(self, reward: str, group: Group) -> list[bool]:
        # The look-up task's two tokens are meant to be cut off.
        strict = self._options.data is not None or self._options.task != "look-up"
        accepted = group.problem.accepted
        return [
            is_correct(one.text, accepted, truncated=strict and one.is_truncated, by_maths=reward == "math")
            for one in group.completions
        ]

    def _verdict(self, group: Group, results: dict[str, list[Any] | Failure], log: Log) -> Verdict | Failure:
        rewards, count = self._options.rewards, len(log.extras)
        by_reward = []
        for reward, name in zip(rewards, self._options.reward_names, strict=True):
            values, prefix = results.get(reward, [None] * count), f"{name}: " * (len(rewards) > 1)
            if isinstance(values, Failure):
                return Failure(prefix + values.cause)
            if len(values) != count:
                return Failure(f"{prefix}it returned {len(values)} rewards for {count} completions")
            scores = [_score_in(value, extras, log) for value, extras in zip(values, log.extras, strict=True)]
            by_reward.append([_checked(score, prefix) for score in scores])
        log.extras = [{name: _as_json(value) for name, value in one.items()} for one in log.extras]
        is_whole = results.keys() == set(rewards)
        each = zip(group.completions, zip(*by_reward, strict=True), strict=True)
        return Verdict([_joined(values, is_whole and one.reward is None) for one, values in each], log)


def _failure(error: BaseException) -> Failure:
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if last.filename == __file__ else f", at {last.filename}:{last.lineno}"
    return Failure(f"{type(error).__name__}: {error}{where}")


def _listed(function: RewardFunction, outcomes: list[Any]) -> list[Any] | Failure:
    """What it returned for each completion."""
    if function.takes_one:
        return outcomes
    [result] = outcomes
    if isinstance(result, Failure):
        return result
    if not isinstance(result, Iterable) or isinstance(result, Mapping):
        return Failure(f"it returned {result!r:.80}, not a list with a reward for each completion")
    return list(result)


def _score_in(value: Any, extras: dict[str, Any], log: Log) -> Any:
    """As in verl, a dict has the reward under `score`, and the rest is for the record."""
    if not isinstance(value, Mapping):
        return value
    if "score" not in value:
        return Failure(f"it returned {value!r:.80}, which has no 'score'")
    for name, item in value.items():
        if name != "score":
            extras[str(name)] = item
            if (number := _number(item)) is not None:
                log.metric(name, number)
    return value["score"]


def _number(value: Any) -> float | None:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return None


def _as_json(value: Any) -> Any:
    """The driver cannot import the user's classes."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return str(value) if (number := _number(value)) is None else number


def _checked(value: Any, prefix: str) -> float | Failure:
    if value is None:  # as in TRL: the reward does not apply, and the others count
        return math.nan
    if isinstance(value, Failure):
        return Failure(prefix + value.cause)
    return Failure(f"{prefix}it returned {value!r:.80}") if (number := _number(value)) is None else number


def _joined(values: tuple[float | Failure, ...], is_whole: bool) -> list[float] | Failure:
    numbers = []
    for value in values:
        if isinstance(value, Failure):
            return value
        numbers.append(value)
    return Failure("it returned None") if is_whole and all(map(math.isnan, numbers)) else numbers
