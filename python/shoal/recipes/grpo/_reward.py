"""The reward mesh's actor. It imports neither torch nor NumPy."""

import asyncio
import importlib.util
import inspect
import logging
import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._options import suggestion
from shoal.recipes._tables import plain
from shoal.recipes.grpo._answers import is_correct
from shoal.recipes.grpo._prompt_file import Problem

_GIVEN = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Failure:
    cause: str


class Reward:
    def __init__(self, reward: str, columns: list[str]) -> None:
        """`columns` are the names that any row has."""
        self._built_in = _maths() if reward == "math" else is_correct if reward == "exact" else None
        if self._built_in is None:
            self._runner = asyncio.Runner()  # one loop for all calls, to which clients and locks get bound
            self._function = _load(reward)
            self._keywords = _keywords(reward, self._function, columns)

    def score(
        self, problem: Problem, texts: list[str], tokens: list[list[int]]
    ) -> list[float | Failure] | Failure:
        """A reward for each of a prompt's completions, or why the call as a whole failed."""
        try:
            if self._built_in:
                return [float(self._built_in(text, problem.answer or "")) for text in texts]
            values = list(self._call(problem, texts, tokens))
        except BaseException as error:  # `sys.exit()` too
            frames = traceback.extract_tb(error.__traceback__)
            where = (
                "" if frames[-1].filename == __file__ else f", at {frames[-1].filename}:{frames[-1].lineno}"
            )
            return Failure(f"{type(error).__name__}: {error}{where}")
        if len(values) != len(texts):
            return Failure(f"it returned {len(values)} rewards for {len(texts)} completions")
        return list(map(_checked, values))

    def _call(self, problem: Problem, texts: list[str], tokens: list[list[int]]) -> Any:
        is_chat = not isinstance(problem.prompt, str)
        columns = {plain(name): value for name, value in problem.columns.items()}
        if problem.answer is not None:
            columns["answer"] = problem.answer
        lists = {name: [value] * len(texts) for name, value in columns.items()} | {
            "prompts": [problem.prompt] * len(texts),
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
            "completion_ids": tokens,
        }
        result = self._function(
            **{name: lists.get(plain(name), [None] * len(texts)) for name in self._keywords}
        )
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _checked(value: Any) -> float | Failure:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return Failure(f"it returned {value!r:.80}")


def _maths() -> Callable[[str, str], bool]:
    import math_verify

    # Its own time limits would turn a hang into a wrong answer. It warns when they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def is_equal(completion: str, answer: str) -> bool:
        is_marked = answer.count("$") > 1 or "\\boxed" in answer
        expected = math_verify.parse(answer if is_marked else f"${answer}$", parsing_timeout=None)
        if not expected:
            raise ValueError(f"math-verify cannot read the answer {answer!r}")
        given = math_verify.parse(completion, parsing_timeout=None)
        return bool(math_verify.verify(expected, given, timeout_seconds=None))

    return is_equal


def _load(reward: str) -> Callable[..., Any]:
    file, _, name = reward.rpartition(":")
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
    if not callable(function := getattr(module, name, None)):
        raise BadInput(f"{file} has no function {name!r}{suggestion(name, vars(module))}")
    return function  # type: ignore[no-any-return]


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
