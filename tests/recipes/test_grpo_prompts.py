import json
import re

import pytest

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo.prompt_file import read_problems
from shoal.recipes.grpo.tasks import load_task

CLEAN = '{"question": "Café\u2028bill?", "answer": "600*2\\n#### 1,200"}\n{"prompt": "2+3=", "answer": 5}\n'


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\n \n").encode(), id="blank lines"),
        pytest.param(CLEAN.rstrip().encode(), id="no last newline"),
        pytest.param(CLEAN.replace("answer", "Answer ").encode(), id="column spelling"),
        pytest.param(CLEAN.replace("}", ', "id": null}').encode(), id="other columns"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(content)
    rows = [(problem.prompt, problem.answer) for problem in read_problems(path)]
    assert rows == [("Café\u2028bill?", "1,200"), ("2+3=", "5")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "answer": "b"', "not valid JSON"),
        (b"prompt,answer", "not valid JSON"),
        (b'"a"', "not a JSON object"),
        (b"[", "a JSON array, not JSON Lines"),
        (rb'{"prompt": "\ud83d", "answer": "b"}', "the prompt has half of a"),
        (b'{"text": "a", "answer": "b"}', "no 'prompt' or 'question' column (found 'text', 'answer')"),
        (b'{"prompt": "a"}', "no 'answer' column"),
        (b'{"prompt": [{"role": "user"}], "answer": "b"}', "the prompt must be text, not a list"),
        (b'{"prompt": "a", "answer": null}', "the answer must be text or a number, not null"),
        (b'{"prompt": "a", "answer": NaN}', "the answer must be text or a number, not NaN"),
        (b'{"prompt": " ", "answer": "b"}', "the prompt is empty"),
        (b'{"prompt": "a", "answer": "working ####"}', "the answer is empty"),
        (b'{"prompt": "caf\xe9", "answer": "b"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(CLEAN.encode() + b"\n" + line)
    with pytest.raises(BadInput, match=re.escape(f"{path}, line 4: {cause}")):
        read_problems(path)


@pytest.mark.parametrize(
    ("content", "cause"), [("\n", "is empty"), ('{"prompt": "a", "answer": 1}\n' * 3, "only one distinct")]
)
def test_too_few_prompts(tmp_path, content, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_text(content)
    with pytest.raises(BadInput, match=cause):
        load_task(Options(data=path))


@pytest.mark.parametrize("seed", range(3))
def test_repeated_prompts_stay_on_one_side_and_no_row_is_lost(tmp_path, seed):
    prompts = [spelling.format(number) for number in range(10) for spelling in ("Say {}", "say  {}")]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": text, "answer": text[-1]}) for text in prompts))
    task = load_task(Options(data=path, held_out=3, seed=seed))
    assert len(task.held_out) == 6
    assert {row.answer for row in task.train}.isdisjoint(row.answer for row in task.held_out)
    assert sorted(row.prompt for row in task.train + task.held_out) == sorted(prompts)


def test_batches_use_every_problem_before_repeating_one(prompt_file):
    task = load_task(Options(data=prompt_file))
    batches = task.batches(3, seed=0)
    first = [problem for _ in range(3) for problem in next(batches)]
    assert (len(task.train), len(first)) == (8, 9)
    assert set(first[:8]) == set(task.train)


@pytest.mark.parametrize("seed", range(3))
def test_built_in_answers_are_right_and_held_out_names_are_unseen(seed):
    task = load_task(Options(seed=seed, steps=200))
    for problem in task.train + task.held_out:
        facts, asked = problem.prompt.split(". ")
        assert asked + problem.answer in facts.split()

    def names(problems):
        return {name for problem in problems for name in re.findall("[A-Za-z]+", problem.prompt)}

    assert names(task.train).isdisjoint(names(task.held_out))
    assert task.held_out == load_task(Options(seed=seed, steps=1)).held_out
