"""What a user's reward is called with, by TRL's signature or by verl's."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shoal.recipes import BadInput
from shoal.recipes._tables import plain
from shoal.recipes.grpo._data.cells import structure
from shoal.recipes.grpo._data.column_names import Columns, loose
from shoal.recipes.grpo._data.columns import ANSWERS
from shoal.recipes.grpo._data.problem import Message, Problem, Prompt
from shoal.recipes.grpo._options import Options

_TRLS = "prompts", "completions", "completion_ids", "truncated", "trainer_state", "log_metric", "log_extra"
_VERLS = "data_source", "solution_str", "ground_truth", "extra_info"
_TRUTHS = "reward_model.ground_truth", "ground_truth", *ANSWERS


class Completion(NamedTuple):
    text: str  # the last reply
    tokens: list[int]
    is_truncated: bool
    messages: list[Message] | None = None  # all that follow the prompt, if the episode was interactive
    environment: Callable[[], Any] | None = None  # makes a copy of it, in the reward's worker
    reward: float | None = None  # the episode's own
    error: str | None = None  # why the episode failed
    observation: str = ""  # what its environment added to the prompt


class Group(NamedTuple):
    problem: Problem
    completions: list[Completion]
    steps_done: int = 0

    def only(self, copies: Iterable[int]) -> "Group":
        return Group(self.problem, [self.completions[copy] for copy in copies], self.steps_done)


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' that a reward's schedule goes by."""

    global_step: int
    max_steps: int


@dataclass
class Log:
    """What rewards tell of a group beside its scores."""

    extras: list[dict[str, Any]]  # for each completion
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def extra(self, column: str, values: Iterable[Any]) -> None:
        for extras, value in zip(self.extras, values, strict=False):
            extras[str(column)] = value


class RewardFunction:
    def __init__(self, name: str, function: Callable[..., Any], options: Options) -> None:
        self.call, self._name, self._options = function, name, options
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._parameters = inspect.signature(function).parameters
        self.takes_one = "solution_str" in self._parameters  # completion, and returns its reward
        self._is_verls = self.takes_one or "solution_strs" in self._parameters
        self._has_environments = bool(getattr(options, "environment", None))
        self._keywords: set[str] = set()

    @property
    def takes_environments(self) -> bool:
        return self._has_environments and "environments" in self._keywords

    def offer(self, columns: Collection[str], where: str) -> None:
        """Raises `BadInput` if it needs more than a file with these columns gives. Case does not count."""
        columns = [*columns, "answer"] if self._options.answer_key else columns
        offered = {*_TRLS, *map(plain, columns), *["environments"] * self._has_environments}
        if self._is_verls:
            has_truth = {loose(name.partition(".")[0]) for name in _TRUTHS} & set(map(loose, columns))
            names = (name for name in _VERLS if has_truth or name != "ground_truth")
            offered, columns = {name if self.takes_one else f"{name}s" for name in names}, []
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._keywords |= {*offered, *columns}
            elif plain(name) in offered:
                self._keywords.add(name)
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                advice = ". Name its column with --answer-key" * name.startswith("ground_truth")
                raise BadInput(
                    f"{self._name} takes {name!r}, which is none of: {', '.join(sorted(offered))} ({where})"
                    + advice * self._is_verls
                )

    def arguments(self, group: Group, log: Log) -> list[dict[str, Any]]:
        """Of each call that the group takes."""
        if self._is_verls:
            given = each = [self._verls(group.problem, one.text) for one in group.completions]
            if not self.takes_one:
                given = [{f"{name}s": [one[name] for one in each] for name in _VERLS}]
        else:
            given = [self._trls(group, log)]
        absent = [None] * len(group.completions)
        return [
            {name: one.get(name, one.get(plain(name), absent)) for name in self._keywords} for one in given
        ]

    def _trls(self, group: Group, log: Log) -> dict[str, Any]:
        problem, count = group.problem, len(group.completions)
        columns = {plain(name): value for name, value in problem.columns.items()} | problem.columns
        if self._options.answer_key:
            columns["answer"] = problem.answer
        is_chat = not isinstance(problem.prompt, str)
        given = {
            "truncated": [one.is_truncated for one in group.completions],
            "trainer_state": TrainerState(group.steps_done, self._options.steps),
            "log_metric": log.metric,
            "log_extra": log.extra,
            **{name: [value] * count for name, value in columns.items()},
            "prompts": [_as_seen(problem, one.observation) for one in group.completions],
            "completions": [_as_trls(one, is_chat) for one in group.completions],
            "completion_ids": [one.tokens for one in group.completions],
        }
        if self.takes_environments:
            given["environments"] = [one.environment and one.environment() for one in group.completions]
        return given

    def _verls(self, problem: Problem, text: str) -> dict[str, Any]:
        def column(*names: str) -> Any:
            return (Columns(problem.columns).find(*names) or (None, None))[1]

        info = structure(column("extra_info")) or {}
        return {
            "data_source": column("data_source"),
            "solution_str": text,
            "ground_truth": problem.answer if self._options.answer_key else column(*_TRUTHS),
            "extra_info": dict(info) if isinstance(info, dict) else info,  # functions do pop from it
        }


def _as_seen(problem: Problem, observation: str) -> Prompt:
    if isinstance(problem.prompt, str):
        return problem.prompt + observation
    return problem.opening(observation)[-len(problem.prompt) :] if observation else problem.prompt


def _as_trls(completion: Completion, is_chat: bool) -> str | list[Message]:
    if completion.messages is not None:
        return completion.messages
    return [{"role": "assistant", "content": completion.text}] if is_chat else completion.text
