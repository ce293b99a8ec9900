"""Finds the prompt and the answer in each row of a file. A row is never skipped: a bad one is an error."""

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

from shoal.recipes import BadInput
from shoal.recipes._tables import Row, plain, read_rows
from shoal.recipes.grpo._answers import final_answer
from shoal.recipes.grpo._options import BUILT_IN_REWARDS, Options

Prompt: TypeAlias = str | list[dict[str, Any]]  # text, or chat messages

# As TRL, GSM8K, OpenRLHF and verl name them. A dot leads into an object.
_PROMPT_KEYS = ("prompt", "question", "input", "problem")
_ANSWER_KEYS = ("answer", "reward_model.ground_truth", "ground_truth", "label", "solution")
_NO_VALUE = ("NaN", "nan", "#N/A")  # what pandas and spreadsheets write for one
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Problem:
    prompt: Prompt
    answer: str | None  # for the built-in rewards
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt's, for the user's reward
    place: str = field(default="", compare=False)


def read_problems(path: Path, options: Options) -> list[Problem]:
    prompt_keys = (plain(options.prompt_key),) if options.prompt_key else _PROMPT_KEYS
    problems = []
    for row in read_rows(path, prompt_keys):
        try:
            problems.append(_problem(row, prompt_keys, options))
        except BadInput as error:
            raise BadInput(f"{row.place}: {error}") from None
    return problems


def _problem(row: Row, prompt_keys: tuple[str, ...], options: Options) -> Problem:
    key, prompt = _find(row.columns, prompt_keys, "--prompt-key")
    if key == "input" and not options.prompt_key and "instruction" in map(plain, row.columns):
        raise BadInput("'input' may be only part of the prompt, beside 'instruction'. Give --prompt-key")
    columns = {name: value for name, value in row.columns.items() if plain(name) != key}
    if options.reward in BUILT_IN_REWARDS or options.answer_key:
        keys = (plain(options.answer_key),) if options.answer_key else _ANSWER_KEYS
        answer = _answer(_find(row.columns, keys, "--answer-key")[1])
        if options.reward == "exact" and ("\n" in answer or "\\boxed" in answer):
            raise BadInput("the answer is a worked solution, which no line can equal. Try --reward math")
    else:
        answer = None
        for name, value in columns.items():
            if isinstance(value, float | str) and str(value) in _NO_VALUE:
                raise BadInput(f"{name!r} is NaN. Leave a missing value null or empty")
    return Problem(_prompt(prompt), answer, columns, row.place)


def _find(columns: dict[str, Any], keys: tuple[str, ...], flag: str) -> tuple[str, Any]:
    for key in keys:
        for steps in [key], key.split("."):
            value: Any = columns
            for step in steps:
                inner = {plain(name): item for name, item in value.items()} if isinstance(value, dict) else {}
                if step not in inner:
                    break
                value = inner[step]
            else:
                return key, value
    found = ", ".join(map(repr, columns)) or "none"
    raise BadInput(f"no {keys[0]!r} column (found {found}). Name it with {flag}")


def _prompt(value: object) -> Prompt:
    if isinstance(value, str):
        if _MESSAGES_AS_TEXT.match(value):
            raise BadInput("the prompt is a list of messages written as text. Use a list, in JSON or parquet")
        if value.strip() in _NO_VALUE:
            raise BadInput(f"the prompt is {value.strip()}")
        texts = [value]
    elif isinstance(value, list):
        for number, message in enumerate(value, start=1):
            parts = message if isinstance(message, dict) else {}
            if not all(isinstance(parts.get(name), str) for name in ("role", "content")):
                raise BadInput(f"message {number} of the prompt must have a 'role' and a 'content', as text")
        texts = [message["content"] for message in value]
    else:
        raise BadInput(f"the prompt must be text or a list of messages, not {_describe(value)}")
    if not "".join(texts).strip():
        raise BadInput("the prompt is empty")
    if any(map(_SURROGATE.search, texts)):
        raise BadInput("the prompt has half of a \\u surrogate pair, as when an emoji is cut in two")
    return value


def _answer(value: object) -> str:
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if is_number and (number := Decimal(str(value))).is_finite():
        return f"{number:f}"
    if not isinstance(value, str):
        raise BadInput(f"the answer must be text or a number, not {_describe(value)}")
    answer = final_answer(value)
    if not answer or answer in _NO_VALUE:
        raise BadInput(f"the answer is {answer or 'empty'}")
    return answer


def _describe(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, default=str)
