import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._prompt_file import read_problems
from shoal.recipes.grpo._tasks import load_task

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
    rows = [(problem.prompt, problem.answer) for problem in read_problems(path, Options())]
    assert rows == [("Café\u2028bill?", "1,200"), ("2+3=", "5")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "answer": "b"', "not valid JSON"),
        (b"prompt,answer", "not valid JSON"),
        (b'"a"', "not a JSON object"),
        (rb'{"prompt": "\ud83d", "answer": "b"}', "the prompt has half of a"),
        (b'{"text": "a", "answer": "b"}', "no 'prompt' column (found 'text', 'answer')"),
        (b'{"prompt": "a", "answer": 1, "answer": 2}', "the key 'answer' is there twice"),
        (b'{"instruction": "a", "input": "b", "answer": 1}', "'input' may be only part of the prompt"),
        (rb'{"problem": "a", "solution": "So $\\boxed{1}$."}', "the answer is a worked solution"),
        (b'{"prompt": "a"}', "no 'answer' column"),
        (b'{"prompt": [{"role": "user"}], "answer": "b"}', "message 1 of the prompt must have"),
        (b'{"prompt": NaN, "answer": "b"}', "the prompt must be text or a list of messages, not NaN"),
        (b'{"prompt": "a", "Prompt": "b", "answer": 1}', "two columns are named 'prompt'"),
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
        read_problems(path, Options())


ROWS = [('Say "a, b"\nthen c; d', "1,200"), ("2+3=", "5")]
TABLE = 'prompt,answer\n"Say ""a, b""\nthen c; d","1,200"\n2+3=,5\n'


def read(path, **options):
    return [
        (problem.prompt, problem.answer) for problem in read_problems(path, Options(data=path, **options))
    ]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TABLE.encode(), id="clean"),
        pytest.param(TABLE.replace("\n", "\r\n").encode("utf-8-sig"), id="windows"),
        pytest.param(b'Prompt;ANSWER\n"Say ""a, b""\nthen c; d";1,200\n2+3=;5', id="semicolons"),
        pytest.param('prompt\tanswer\n"Say ""a, b""\nthen c; d"\t1,200\n2+3=\t5'.encode("utf-16"), id="tabs"),
        pytest.param(TABLE.replace("\n2", "\n\n,\n2").encode(), id="blank rows"),
        pytest.param(f"Sums, week 3\n\n{TABLE}".encode(), id="title"),
        pytest.param(f"Question,\n{TABLE}".encode(), id="a title that could be a header"),
        pytest.param(TABLE.replace("answer", " answer,,").replace(",5", ", 5,,").encode(), id="padding"),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (path := tmp_path / "prompts.CSV").write_bytes(content)
    assert read(path) == ROWS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a, b,5", "3 cells, and the header has 2"),
        ("a", "1 cells, and the header has 2"),
        ('"a,5\nb,6', "unexpected end of data"),
        ("a,", "the answer is empty"),
        ("a,NaN", "the answer is NaN"),
        ("prompt,answer", "the header again"),
        ("\"[{'role': 'user', 'content': 'a'}]\",5", "the prompt is a list of messages written as text"),
    ],
)
def test_a_bad_row_of_a_table_is_named_with_its_cause(tmp_path, line, cause):
    (path := tmp_path / "prompts.csv").write_text(TABLE + line)
    with pytest.raises(BadInput, match=re.escape(f"{path}, line 5: {cause}")):
        read(path)


def test_quotation_marks_swallow_no_rows_of_a_file_with_tabs(tmp_path):
    (path := tmp_path / "prompts.tsv").write_text('prompt\tanswer\n"Hello\t1\nsecond\t2\nA pipe of 5"\t3\n')
    with pytest.raises(BadInput, match="line 2: a quotation mark takes in the next rows"):
        read(path)


def test_a_json_array_and_the_line_of_its_bad_item(tmp_path):
    items = [{"question": prompt, "answer": answer} for prompt, answer in ROWS]
    (path := tmp_path / "prompts.json").write_text(json.dumps(items, indent=2))
    assert read(path) == ROWS
    path.write_text(json.dumps([*items, {"question": "a"}], indent=2))
    with pytest.raises(BadInput, match="line 10: no 'answer' column"):
        read(path)


def test_verls_parquet(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+3="}]
    others = {"data_source": "sums", "reward_model": {"ground_truth": "5"}, "extra_info": {"index": 0}}
    rows = [{"prompt": messages, **others}, {"prompt": None, **others}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[:1]), path := tmp_path / "train.parquet")
    [problem] = read_problems(path, Options())
    assert (problem.prompt, problem.answer, problem.columns) == (messages, "5", others)

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    with pytest.raises(BadInput, match=r"row 2: the prompt must be .* not null"):
        read(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(BadInput, match=r"cannot read .*train\.parquet"):
        read(path)


def test_columns_that_the_user_names_and_openrlhfs_own(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(
        '{"input": "a", "label": 1, "Text": "b", "gold": {"n": 2.5}}'
    )
    assert read(path) == [("a", "1")]
    assert read(path, prompt_key="text", answer_key="gold.n") == [("b", "2.5")]


def test_a_users_reward_needs_no_answer_but_takes_no_nan(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "a", "weight": null}')
    assert read(path, reward="mine.py:score") == [("a", None)]
    path.write_text('{"prompt": "a", "weight": NaN}')
    with pytest.raises(BadInput, match="line 1: 'weight' is NaN"):
        read(path, reward="mine.py:score")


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
    options = Options(steps=3, prompts=3)
    batches = list(task.batches(options))
    first = [problem.prompt for _, problems in batches for problem in problems]
    assert (len(task.train), len(first)) == (8, 9)
    assert set(first[:8]) == {problem.prompt for problem in task.train}
    assert list(task.batches(options, after=1)) == batches[1:]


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
