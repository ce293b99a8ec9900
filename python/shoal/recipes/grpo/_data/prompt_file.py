"""Makes a problem of each row of a file, or notes why it cannot."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._options import several, suggestion
from shoal.recipes._tables import is_missing, read_rows
from shoal.recipes.grpo._data.answer_column import AnswerColumn
from shoal.recipes.grpo._data.answers import can_be_earned, is_correct
from shoal.recipes.grpo._data.bad_rows import BadRows
from shoal.recipes.grpo._data.cells import squeezed
from shoal.recipes.grpo._data.choices import AnswerKey
from shoal.recipes.grpo._data.column_names import left_columns, loose
from shoal.recipes.grpo._data.columns import Parts, find_parts, prompt_names
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._options import ONCE_UNREAD, Options

_SUMMARIES = "total", "subtotal", "grand total"


@dataclass(frozen=True)
class PromptFile:
    path: Path
    problems: list[Problem]
    bad_rows: BadRows
    taken: dict[str, str]  # the columns that prompts and answers are made of, and what each is
    left: list[str]


def read_prompt_file(path: Path, options: Options) -> PromptFile:
    """Bad rows are an error at once only if there are no others, since the model may find more."""
    bad_rows, found = BadRows(path), list[Parts]()
    of_this_file = replace(options, data=path)
    advice = "name the column with --prompt-key"
    for row in read_rows(path, prompt_names(options), advice=advice, malformed=bad_rows.faults):
        with bad_rows.noting(row.place):
            found.append(find_parts(row, of_this_file))

    answers = AnswerColumn((parts.answer for parts in found), found[0].row.delimiter if found else None)
    answered = []
    for parts in found:
        with bad_rows.noting(parts.row.place):
            answered.append((parts, _problem(parts, answers, options)))

    if options.built_in_rewards:
        key = AnswerKey((p.choices, one) for p, problem in answered if p.choices for one in problem.accepted)
        problems = []
        for parts, problem in answered:
            with bad_rows.noting(problem.place):
                problems.append(_scorable(problem, parts, key, options))
    else:
        problems = [problem for _, problem in answered]
    if not problems:
        bad_rows.settle(0, skip=False)

    taken = {name: use for parts in found for name, use in parts.taken.items()}
    names = dict.fromkeys(name for parts in found for name in parts.row.columns)
    known = set(map(loose, (*names, *ONCE_UNREAD)))
    left: list[str] = several(options.leave_column)
    if path == options.data and (unknown := [name for name in left if loose(name) not in known]):
        raise BadInput(f"--leave-column: {path} has no column {unknown[0]!r}{suggestion(unknown[0], names)}")
    used = {*taken, *(name.partition(".")[0] for name in taken)}
    return PromptFile(path, problems, bad_rows, taken, [name for name in names if name not in used])


def _problem(parts: Parts, answers: AnswerColumn, options: Options) -> Problem:
    columns = {name: value for name, value in parts.row.columns.items() if name != parts.prompt_column}
    if parts.row.delimiter and squeezed(str(parts.prompt)).removesuffix(":") in _SUMMARIES:
        raise BadInput(f"{parts.prompt!r} sums up the table, and is no prompt")
    answer = parts.answer
    is_for_functions = isinstance(answer, dict | list | bool) and not options.built_in_rewards
    if (options.built_in_rewards or options.answer_key) and not is_for_functions:
        is_a_choice = parts.choices and answer in parts.choices.texts  # as "N/A" or "1,125" may be
        answer = answer if is_a_choice else answers.read(answer, parts.answer_column)
        if parts.choices and isinstance(parts.answer, bool):
            answer = [text for text in parts.choices.texts if text.casefold() in answer] or answer
    if options.reward_functions and not options.answer_key:
        for name, value in columns.items():
            if _is_nan(value) and loose(name) not in left_columns(options):
                raise BadInput(
                    f"{name!r} is NaN. Leave a missing value null or empty, or add --leave-column {name}"
                )
    row = dict(parts.row.columns) if options.plays_rows else {}
    return Problem(parts.prompt, answer, columns, parts.row.place, parts.system, parts.tools, row=row)


def _is_nan(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return isinstance(value, str) and is_missing(value) and value.strip().casefold() != "n/a"


def _scorable(problem: Problem, parts: Parts, key: AnswerKey, options: Options) -> Problem:
    """Tries the row's own answer against the built-in rewards."""
    if parts.choices:
        meanings = [key.meaning(parts.choices, answer) for answer in problem.accepted]
        problem = replace(problem, choice=tuple(one for meaning in meanings for one in meaning))
    for reward in options.built_in_rewards:
        if not any(can_be_earned(answer, by_maths=reward == "math") for answer in problem.accepted):
            raise BadInput(
                f"--reward {reward} cannot be earned: the answer may be a worked solution, or cut short. "
                "Box its result, name another column with --answer-key, or give --reward FILE.py:FUNCTION"
            )
    last = {} if isinstance(problem.prompt, str) else problem.prompt[-1]
    if last.get("role") == "assistant" and is_correct(last["content"], problem.accepted, truncated=True):
        raise BadInput("the prompt ends in a message from the assistant that gives the answer away")
    return problem
