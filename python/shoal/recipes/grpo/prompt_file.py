"""Reads prompts and their answers from JSON Lines. A row is never skipped: a bad one is an error."""

import codecs
import json
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes.grpo.answers import final_answer

_PROMPT_COLUMNS = ("prompt", "question")
_ANSWER_COLUMNS = ("answer",)
_EXAMPLE = '{"prompt": "What is 2 + 3?", "answer": "5"}'


@dataclass(frozen=True)
class Problem:
    prompt: str
    answer: str
    line: int | None = None  # in the prompt file


def read_problems(path: Path) -> list[Problem]:
    problems = []
    # Not `splitlines`, which also cuts at characters that JSON allows inside a string.
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, start=1):
        if text := line.lstrip("\ufeff").strip():  # joined files keep each part's byte-order mark
            try:
                problems.append(_parse(text, number))
            except BadInput as error:
                raise BadInput(f"{path}, line {number}: {error}") from None
    if not problems:
        raise BadInput(f"{path} is empty. Each line should look like {_EXAMPLE}")
    return problems


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text. Save the file as JSON Lines in UTF-8") from None


def _parse(text: str, line: int) -> Problem:
    if text.startswith("["):
        raise BadInput(f"a JSON array, not JSON Lines. Each line should look like {_EXAMPLE}")
    try:
        row = json.loads(text, parse_float=Decimal, parse_int=Decimal)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadInput(f"not valid JSON ({cause}). Each line should look like {_EXAMPLE}") from None
    if not isinstance(row, dict):
        raise BadInput(f"not a JSON object. Each line should look like {_EXAMPLE}")

    prompt, answer = _column(row, _PROMPT_COLUMNS), _column(row, _ANSWER_COLUMNS)
    if isinstance(answer, Decimal):
        answer = f"{answer:f}"
    if not isinstance(prompt, str):
        raise BadInput(f"the prompt must be text, not {_describe(prompt)}")
    if not isinstance(answer, str):
        raise BadInput(f"the answer must be text or a number, not {_describe(answer)}")
    if not prompt.strip():
        raise BadInput("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise BadInput("the prompt has half of a \\u surrogate pair, as when an emoji is cut in two")
    if not final_answer(answer):
        raise BadInput("the answer is empty")
    return Problem(prompt, final_answer(answer), line)


def _column(row: dict[str, object], names: tuple[str, ...]) -> object:
    columns = {key.strip().casefold(): value for key, value in row.items()}
    for name in names:
        if name in columns:
            return columns[name]
    wanted, found = " or ".join(map(repr, names)), ", ".join(map(repr, row)) or "none"
    raise BadInput(f"no {wanted} column (found {found})")


def _describe(value: object) -> str:
    return {list: "a list", dict: "an object", Decimal: "a number"}.get(type(value)) or json.dumps(value)
