"""The built-in task with a tool."""

import re

import pytest

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.calculator import calculator
from shoal.recipes.grpo._data.tasks import built_in_task


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("7311 * 8765", "64080915"),
        (" -(2 + 3) * +4 - 1", "-21"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        ("2 / 3", "0.666666666667"),
        ("2 * 10^20 + 2**-1 * 2", "200000000000000000001"),
        ("1 ^ 10^99", "1"),
    ],
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("abs(-1)", "numbers, brackets"),
        ("1,234 + 5", "numbers, brackets"),
        (12, "numbers, brackets"),
        ("(" * 5000, "200 characters"),
        ("2 +", "not an arithmetic"),
        ("2(3)", "not an arithmetic"),
        ("...", "not an arithmetic"),
        ("1 / (2 - 2)", "by zero"),
        ("0 ^ -1", "by zero"),
        ("2 ^ 0.5", "whole number"),
        ("9 ^ 9 ^ 9", "too many digits"),
        ("0.5 ^ -99999999999", "too many digits"),
        ("9^300 * 9^300", "too many digits"),
    ],
)
def test_the_calculator_refuses_all_else_with_a_reason(expression, message):
    with pytest.raises(ValueError, match=message):
        calculator(expression)


def test_held_out_problems_share_no_number_with_training_and_answers_fit_their_words():
    task = built_in_task(Options(task="calculator", held_out=300))
    seen, unseen = (
        {number for problem in problems for number in re.findall(r"\d+", problem.prompt[-1]["content"])}
        for problems in (task.train, task.held_out)
    )
    assert len(unseen) > 400
    assert not seen & unseen
    for problem in task.train:
        b, a = sorted(map(int, re.findall(r"\d+", question := problem.prompt[-1]["content"])))
        is_product = re.search("times|product|[Ee]ach|a day", question)
        is_difference = re.search("minus|Subtract|left|remain", question)
        assert int(problem.answer) == (a * b if is_product else a - b if is_difference else a + b)


def test_the_task_has_defaults_of_its_own_and_takes_no_data():
    assert Options(task="calculator").max_new_tokens > 50 > Options().max_new_tokens
    assert Options(task="calculator", max_new_tokens=7).max_new_tokens == 7
    with pytest.raises(BadInput, match="Leave out --task or --data"):
        Options(task="calculator", data="prompts.jsonl")
