import json
import random
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from recipes.conftest import write_rows

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.prompt_file import read_prompt_file
from shoal.recipes.grpo._data.prompt_order import PromptOrder
from shoal.recipes.grpo._data.tasks import built_in_task, task_of

CLEAN = '{"question": "Café\u2028bill?", "answer": "600*2\\n#### 1,200"}\n{"prompt": "2+3=", "answer": 5}\n'


def read_problems(path, options):
    file = read_prompt_file(path, options)
    file.bad_rows.settle(len(file.problems), skip=options.skip_bad_rows)
    return file.problems


def load_task(options):
    return task_of(read_prompt_file(options.data, options), options, lambda problem: problem)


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
        (b'{"text": "a", "answer": "b"}', "no 'prompt' column (found 'text', 'answer')"),
        (b'{"prompt": "a", "answer": 1, "answer": 2}', "the key 'answer' is there twice"),
        (rb'{"problem": "a", "solution": "Add them.\nDone."}', "--reward exact cannot be earned"),
        (rb'{"problem": "a", "answer": "\\frac{1}{2"}', "--reward exact cannot be earned"),
        (b'{"prompt": "a", "answer": "n/a"}', "the answer is n/a, which stands for none"),
        (b'{"prompt": "a", "answer": [3, 1]}', "the answer is a list of numbers, which may be"),
        (b'{"prompt": "a", "answer": {"numbers": [1], "target": 1}}', "the answer is an object of 'numbers'"),
        (b'{"prompt": "a", "choices": ["x", "y"], "answer": "C"}', "the answer 'C' is none of the choices"),
        (
            b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}',
            "message 1 of the prompt holds more",
        ),
        (
            b'{"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "7"}], '
            b'"answer": 7}',
            "the prompt ends in a message from the assistant that gives the answer away",
        ),
        (b'{"prompt": [{"role": "usr", "content": "a"}]}', "no message of the prompt has the role 'user'"),
        (b'{"prompt": "a"}', "no 'answer' column"),
        (b'{"prompt": [{"role": "user"}], "answer": "b"}', "message 1 of the prompt must have"),
        (b'{"prompt": NaN, "answer": "b"}', "the prompt must be text or a list of messages, not NaN"),
        (
            b'{"prompt": "a", "Prompt": "b", "answer": 1}',
            "there are columns named both 'prompt' and 'Prompt'",
        ),
        (b'{"prompt": "<image>x?", "images": ["x.png"], "answer": 1}', "the prompt shows an image"),
        (rb'{"prompt": "a", "tools": "[{\"name\"", "answer": 1}', "'tools' is neither JSON nor Python"),
        (
            b'{"prompt": "a", "answer": {"x": 1, "y": 2}}',
            "the answer is an object of 'x', 'y'. Score it with",
        ),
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


ROWS = [('Say "a, b"\nthen c; d', "1200"), ("2+3=", "5")]
TABLE = 'prompt,answer\n"Say ""a, b""\nthen c; d",1200\n2+3=,5\n'


def read(path, **options):
    return [
        (problem.prompt, problem.answer) for problem in read_problems(path, Options(data=path, **options))
    ]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TABLE.encode(), id="clean"),
        pytest.param(TABLE.replace("\n", "\r\n").encode("utf-8-sig"), id="windows"),
        pytest.param(b'Prompt;ANSWER\n"Say ""a, b""\nthen c; d";1200\n2+3=;5', id="semicolons"),
        pytest.param('prompt\tanswer\n"Say ""a, b""\nthen c; d"\t1200\n2+3=\t5'.encode("utf-16"), id="tabs"),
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
        ('a,"2,5"', "the answer '2,5' may be a number or a list"),
        ("a,NA", "the answer is NA, which stands for none"),
        ("prompt,answer", "the header again"),
        ("\"[{'role': 'user', 'content': a}]\",5", "the prompt is a list of messages, written as text"),
        ("a,(3)", "the answer '(3)' may be a negative number"),
        ("Total,5", "'Total' sums up the table"),
        ("a,1.23457E+11", "the answer '1.23457E+11' has lost digits"),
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


def test_of_names_that_differ_only_in_case_the_user_chooses_one(tmp_path):
    path = write_rows(
        tmp_path / "prompts.jsonl", [{"question": "a", "Question": "b", "answer": 1, "x": 1, "X": 2}]
    )
    with pytest.raises(BadInput, match="Choose one with --prompt-key"):
        read(path)
    assert [read(path, prompt_key=key) for key in ("question", "Question")] == [[("a", "1")], [("b", "1")]]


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
    options = Options(prompts=3)
    drawn = PromptOrder(task.train, options).draw(9)
    assert (len(task.train), list(drawn)) == (8, list(range(9)))
    assert {drawn[at].prompt for at in range(8)} == {problem.prompt for problem in task.train}
    assert PromptOrder(task.train, options, done=1).draw(6) == {at: drawn[at] for at in range(3, 9)}


@pytest.mark.parametrize("ahead", [0, 3, 7])
def test_resumes_neither_repeat_nor_skip_a_prompt_in_whatever_order_groups_finish(ahead):
    rng, problems, options, trained, place = random.Random(ahead), list(range(1000)), Options(), {}, {}
    for _ in range(6):
        order = PromptOrder(problems, options, place=json.loads(json.dumps(place)))
        running = {}
        for _ in range(2):
            count = rng.randint(1, 5)
            running |= order.draw(count + ahead - len(running))
            order.spend(finished := rng.sample(sorted(running), count))
            assert trained.keys().isdisjoint(finished)
            trained |= {at: running.pop(at) for at in finished}
        place = order.place()
    trained |= PromptOrder(problems, options, place=place).draw(30)
    assert trained == PromptOrder(problems, options).draw(len(trained))


@pytest.mark.parametrize("seed", range(3))
def test_built_in_answers_are_right_and_held_out_names_are_unseen(seed):
    task = built_in_task(Options(seed=seed, steps=200))
    for problem in task.train + task.held_out:
        facts, asked = problem.prompt.split(". ")
        assert asked + problem.answer in facts.split()

    def names(problems):
        return {name for problem in problems for name in re.findall("[A-Za-z]+", problem.prompt)}

    assert names(task.train).isdisjoint(names(task.held_out))
    assert task.held_out == built_in_task(Options(seed=seed, steps=1)).held_out


USER = {"role": "user", "content": "Why?"}
LISTED = "Why?\n\nA. Rome\nB. Paris"


@pytest.fixture
def problem_of(tmp_path):
    def problem_of(row, **options):
        path = write_rows(tmp_path / "prompts.jsonl", [row, row])
        return read_problems(path, Options(data=path, **options))[0]

    return problem_of


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": [USER]}, [USER]),
        ({"context_messages": json.dumps([USER])}, [USER]),
        ({"dialogue": [USER]}, [USER]),
        ({"prompt": repr([USER])}, [USER]),
        ({"prompt": str(np.array([USER, USER]))}, [USER, USER]),
        ({"messages": [{"role": "human", "value": "Why?"}, {"from": "model", "value": "So."}]}, [USER]),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, [USER]),
        ({"messages": [USER, {"role": "assistant", "content": "So."}]}, [USER]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]}, [USER]),
        ({"instruction": "Say why.", "input": "Rain"}, "Say why.\n\nRain"),
        ({"instruction": "Say why.", "input": ""}, "Say why."),
        ({"question": "Why?", "context": ["It", "rains."]}, "It\n\nrains.\n\nWhy?"),
        ({"question": "It rains. Why?", "passage": "It rains."}, "It rains. Why?"),
        ({"question": "Why?", "options": "a ) 1 , b ) 2"}, "Why?\n\na ) 1 , b ) 2"),
        ({"question": "a + b?", "a": 1, "b": 2}, "a + b?"),
    ],
)
def test_a_prompt_is_made_of_the_columns_whose_meaning_is_settled(problem_of, row, prompt):
    assert problem_of(row | {"answer": "x"}).prompt == prompt


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["Rome", "Paris"], "answer": "B"},
        {"choices": ["Rome", "Paris"], "answer": "paris"},
        {"choices": '["Rome", "Paris"]', "answer": "(b)"},
        {"options": ["A) Rome", "B) Paris"], "answer": "B) Paris"},
        {"options": {"A": "Rome", "B": "Paris", "C": None}, "answer": "B"},
        {"choices": {"text": ["Rome", "Paris"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "A", "text": "Rome"}, {"label": "B", "text": "Paris"}], "answer": "B"},
        {"options": {"B": "Paris", "A": "Rome"}, "answer": "B"},
        {"A": "Rome", "B": "Paris", "answer": "B"},
        {"option_a": "Rome", "option_b": "Paris", "answer": "Paris"},
        {"Option A": "Rome", "Option B": "Paris", "Correct Answer": "B"},
        {"option1": "Rome", "option2": "Paris", "answer": 2},
        {"A": "Rome", "B": "Paris", "answer": "(b)"},
        {"A": "Rome", "B": "Paris", "C": "", "answer": "Paris"},
        {"choices": str(np.array(["Rome", "Paris"])), "answer": "B"},
        {"choices": [{"id": "A", "text": "Rome"}, {"id": "B", "text": "Paris"}], "answer": "B"},
        {"question": LISTED, "choices": ["Rome", "Paris"], "answer": "Paris"},
    ],
)
def test_choices_are_listed_once_and_answered_by_letter_or_text(problem_of, row):
    problem = problem_of({"question": "Why?"} | row)
    assert (problem.prompt, problem.accepted) == (LISTED, ["B", "Paris"])


def test_choices_that_the_question_lists_in_another_order_are_left(problem_of):
    problem = problem_of({"question": LISTED, "choices": ["Paris", "Rome"], "answer": "B"})
    assert (problem.prompt, problem.accepted) == (LISTED, ["B"])


@pytest.mark.parametrize(
    ("choices", "answers", "letters"),
    [
        ("xyz", [0, 2, 1], "ACB"),
        ("xyz", [3, 2, 1], "CBA"),
        ("312", [0, 2, 1], "ACB"),
        ("172", [7, 2, 1], "BCA"),
        ("xyz", [0.0, 2.0], "AC"),
        (["x", None, "y", "z"], [0, 2], "AC"),
        ("CAD", ["A", "D"], "BC"),
        ("CAD", ["A", "B"], "AB"),
        (["False", "True"], [True, False], "BA"),
        ("xyz", [2, 1], None),
    ],
)
def test_the_whole_column_shows_what_a_number_among_choices_means(tmp_path, choices, answers, letters):
    rows = [{"question": "Which?", "choices": list(choices), "answer": answer} for answer in answers]
    path = write_rows(tmp_path / "prompts.jsonl", rows)
    if letters:
        assert "".join(problem.accepted[0] for problem in read_problems(path, Options())) == letters
    else:
        with pytest.raises(BadInput, match="may be a position from 0 or a position from 1"):
            read(path)


def test_system_and_tools_stay_beside_a_text_prompt_unless_they_are_left(problem_of):
    tools = [{"name": "add"}]
    row = {
        "question": "Why?",
        "system": "Be brief.",
        "tools": json.dumps(tools),
        "context": "Rain.",
        "answer": 1,
    }
    problem = problem_of(row)
    assert (problem.prompt, problem.system, problem.tools) == ("Rain.\n\nWhy?", "Be brief.", tools)
    problem = problem_of(row, leave_column=["System", "tools", "context"])
    assert (problem.prompt, problem.system, problem.tools) == ("Why?", None, None)
    assert problem.columns["system"] == "Be brief."
    with pytest.raises(BadInput, match=r"no column 'sytem'\. Did you mean 'system'"):
        problem_of(row, leave_column="sytem")
    with pytest.raises(BadInput, match="another system message"):
        problem_of(row | {"question": [{"role": "system", "content": "Be long."}, USER]})


@pytest.mark.parametrize(
    ("row", "accepted"),
    [
        ({"answer": ["NYC", "New York"]}, ["NYC", "New York"]),
        ({"answer": ["N/A"]}, ["N/A"]),
        ({"answer": "None"}, ["None"]),
        ({"answers": [{"text": "NYC", "answer_start": 3}]}, ["NYC"]),
        ({"completion": [{"role": "assistant", "content": "7"}]}, ["7"]),
        ({"answer": False}, ["false", "no"]),
        ({"answers": {"text": ["NYC"], "answer_start": [3]}}, ["NYC"]),
        ({"reward_model": {"ground_truth": {"target": ["NYC"]}}}, ["NYC"]),
        ({"reward_model": "{'ground_truth': '7'}"}, ["7"]),
        ({"solution": "Add.\nDone.", "final_answer": "7"}, ["7"]),
        ({"messages": [USER, {"role": "assistant", "content": "3 + 4\n#### 7"}]}, ["7"]),
    ],
)
def test_forms_of_answers(problem_of, row, accepted):
    assert problem_of({"messages": [USER]} | row).accepted == accepted


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,125", "2,5", "1E+06", "12,5 %", "3,50 €"], ["1.125", "2.5", "1E+06", "12.5%", "3.50"]),
        (["1.125", "2,5", "x #### 1,200"], ["1125", "2.5", "1,200"]),
        (["1,125", "2.5"], ["1,125", "2.5"]),
        (["1,125", "7"], "line 2: '1,125' may be a fraction or the whole number 1125"),
        (["2.5", "3,5"], "line 3: the answer '3,5' may be a number or a list"),
    ],
)
def test_numbers_among_semicolons(tmp_path, cells, expected):
    (path := tmp_path / "prompts.csv").write_text("prompt;answer\n" + "".join(f"a;{one}\n" for one in cells))
    if isinstance(expected, list):
        assert [answer for _, answer in read(path)] == expected
    else:
        with pytest.raises(BadInput, match=expected):
            read(path)


def test_paragraphs_in_a_tables_cell(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("context,question,answer\n['It' 'rains.'],Why?,1\n")
    assert read(path) == [("It\n\nrains.\n\nWhy?", "1")]


def test_rows_in_a_wrapper_and_a_file_in_a_windows_code_page(tmp_path):
    (path := tmp_path / "prompts.json").write_text(json.dumps({"data": [{"question": "a", "answer": 1}]}))
    assert read(path) == [("a", "1")]
    (path := tmp_path / "prompts.csv").write_bytes("prompt;answer\r\nCafé?;1\r\n".encode("cp1252"))
    with pytest.raises(BadInput, match="Windows code page"):
        read(path)
