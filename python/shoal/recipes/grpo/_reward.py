"""The reward mesh's actor. It imports neither torch nor NumPy."""

import asyncio
import functools
import hashlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from shoal.recipes import BadInput
from shoal.recipes._options import suggestion
from shoal.recipes._tables import plain
from shoal.recipes.grpo._answers import is_correct
from shoal.recipes.grpo._options import BUILT_IN_REWARDS, Options
from shoal.recipes.grpo._problem import Problem

_GIVEN = ("prompts", "completions", "completion_ids", "truncated")


@dataclass(frozen=True)
class Failure:
    cause: str


class Completion(NamedTuple):
    text: str
    tokens: list[int]
    is_truncated: bool


# For each completion, each reward's value (NaN where one does not apply); or why the whole call failed.
RewardResult: TypeAlias = list[list[float] | Failure] | Failure


class Reward:
    def __init__(self, options: Options, columns: list[str]) -> None:
        """`columns` are the names that any row has."""
        self._options = options
        self._runner = asyncio.Runner()  # one loop for all calls, to which clients and locks get bound
        offered = [*columns, "answer"] if options.answer_key else columns
        known = set(sys.modules)
        self._functions = {reward: _load(reward) for reward in options.reward_functions}
        self._keywords = {reward: _keywords(reward, one, offered) for reward, one in self._functions.items()}
        self._sources = _digests(options.reward_functions, sys.modules.keys() - known)

    def sources(self) -> dict[str, str]:
        """A digest of each function's file, and of the files in its folder that it imported."""
        return self._sources

    def score(self, problem: Problem, completions: list[Completion]) -> RewardResult:
        """The completions are of one prompt."""
        by_reward = []
        for reward, name in zip(self._options.rewards, self._options.reward_names, strict=True):
            values = self._values(reward, problem, completions)
            prefix = f"{name}: " if len(self._options.rewards) > 1 else ""
            if isinstance(values, Failure):
                return Failure(prefix + values.cause)
            by_reward.append([_checked(value, prefix) for value in values])
        return [_joined(values) for values in zip(*by_reward, strict=True)]

    def _values(self, reward: str, problem: Problem, completions: list[Completion]) -> list[Any] | Failure:
        try:
            score = self._built_in if reward in BUILT_IN_REWARDS else self._call
            result = score(reward, problem, completions)
            if not isinstance(result, Iterable):
                return Failure(f"it returned {result!r:.80}, not a list with a reward for each completion")
            values = list(result)
        except BaseException as error:  # `sys.exit()` too
            frames = traceback.extract_tb(error.__traceback__)
            where = (
                "" if frames[-1].filename == __file__ else f", at {frames[-1].filename}:{frames[-1].lineno}"
            )
            return Failure(f"{type(error).__name__}: {error}{where}")
        if len(values) != len(completions):
            return Failure(f"it returned {len(values)} rewards for {len(completions)} completions")
        return values

    def _built_in(self, reward: str, problem: Problem, completions: list[Completion]) -> list[bool]:
        strict = self._options.data is not None  # the built-in task's two tokens are meant to be cut off
        return [
            is_correct(text, problem.accepted, truncated=strict and truncated, by_maths=reward == "math")
            for text, _, truncated in completions
        ]

    def _call(self, reward: str, problem: Problem, completions: list[Completion]) -> Any:
        count, is_chat = len(completions), not isinstance(problem.prompt, str)
        texts, tokens, truncated = map(list, zip(*completions, strict=True))
        columns = {plain(name): value for name, value in problem.columns.items()} | problem.columns
        if self._options.answer_key:
            columns["answer"] = problem.answer
        lists = {
            "truncated": truncated,
            **{name: [value] * count for name, value in columns.items()},
            "prompts": [problem.prompt] * count,
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
            "completion_ids": tokens,
        }
        absent = [None] * count
        arguments = {
            name: lists.get(name) or lists.get(plain(name), absent) for name in self._keywords[reward]
        }
        result = self._functions[reward](**arguments)
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _checked(value: Any, prefix: str) -> float | Failure:
    if value is None:  # as in TRL: the reward does not apply, and the others count
        return math.nan
    try:
        if not isinstance(value, str | bytes) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return Failure(f"{prefix}it returned {value!r:.80}")


def _joined(values: tuple[float | Failure, ...]) -> list[float] | Failure:
    numbers = []
    for value in values:
        if isinstance(value, Failure):
            return value
        numbers.append(value)
    return Failure("it returned None") if all(map(math.isnan, numbers)) else numbers


def _load(reward: str) -> Callable[..., Any]:
    file, _, name = reward.rpartition(":")
    module = _imported(file)
    if not callable(function := getattr(module, name, None)):
        raise BadInput(f"{file} has no function {name!r}{suggestion(name, vars(module))}")
    return function  # type: ignore[no-any-return]


@functools.cache  # functions of one file share what it loads
def _imported(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    spec = importlib.util.spec_from_file_location(
        path.stem if path.stem not in sys.modules else "_reward", path
    )
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise BadInput(f"cannot load {place}: {type(error).__name__}: {error}") from None
    return module


def _digests(rewards: list[str], modules: Iterable[str]) -> dict[str, str]:
    loaded = (str(getattr(sys.modules[name], "__file__", "")) for name in sorted(modules))
    imported = [Path(file) for file in loaded if file.endswith(".py") and "-packages/" not in file]
    files = []  # named as the user would, so that a project can move
    for file in (Path(reward.rpartition(":")[0]) for reward in rewards):
        folder = file.parent.expanduser().resolve()
        files += [file, *(file.parent / one.relative_to(folder) for one in imported if folder in one.parents)]
    return {str(file): hashlib.sha256(file.expanduser().read_bytes()).hexdigest() for file in files}


def _keywords(reward: str, function: Callable[..., Any], columns: list[str]) -> set[str]:
    """What to call it with. A parameter finds its column in any letter case."""
    offered = {*_GIVEN, *map(plain, columns)}
    keywords = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords |= {*offered, *columns}
        elif plain(name) in offered:
            keywords.add(name)
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise BadInput(f"{reward} takes {name!r}, which is none of: {', '.join(sorted(offered))}")
    return keywords
