"""CSV and JSON files give the same transitions as arrays do, however they were saved."""

import base64
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shoal.recipes import BadInput
from shoal.recipes.offline import Options
from shoal.recipes.offline._data import load, text

SEEN = np.arange(18).reshape(6, 3) / 8 - 1
REWARDS = [-1250.5, 2.125, 0.5, 1000]
ROWS = [
    {
        "obs": SEEN[at].tolist(),
        "action": 0.25 * row,
        "reward": REWARDS[row],
        "next_obs": SEEN[at + 1].tolist(),
    }
    | {"done": row % 2 == 1, "player": "Zoë"}
    for row, at in enumerate([0, 1, 3, 4])
]
FRAME = pd.DataFrame(ROWS)
FLAT = pd.concat(
    [
        *(pd.DataFrame(FRAME[name].tolist()).add_prefix(f"{name}_") for name in ("obs", "next_obs")),
        FRAME.drop(columns=["obs", "next_obs"]),
    ],
    axis=1,
)
TABLE = FLAT.to_csv(index=False)
GERMAN = FLAT.to_csv(index=False, sep=";", decimal=",").replace("True", "WAHR").replace("False", "FALSCH")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text, "_BATCH", 3)


def read(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load(Options(data=name, env="Pendulum-v1", reward_scale=1, **options))


def assert_is_right(dataset):
    assert {role: values.tolist() for role, values in dataset.transitions.items()} == {
        "observations": FRAME.obs.tolist(),
        "actions": [[0], [0.125], [0.25], [0.375]],
        "rewards": REWARDS,
        "next_observations": FRAME.next_obs.tolist(),
        "terminals": [False, True, False, True],
    }


def printed(form):
    return FRAME.assign(obs=FRAME.obs.map(form), next_obs=FRAME.next_obs.map(form)).to_csv()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


TABLES = {
    "clean": TABLE,
    "Excel in Germany": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "thousands points": GERMAN.replace("1250", "1.250").replace("1000,0", "1.000"),
    "thousands commas": TABLE.replace("-1250.5", '"-1,250.5"').replace("1000.0", '"1,000"'),
    "Unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "semicolons and points": TABLE.replace(",", ";"),
    "quoted decimal commas": FLAT.to_csv(index=False, decimal=","),
    "title and words": "Run 3\n\n" + TABLE.replace("next_obs_", "Next Obs ").replace("-", "\N{MINUS SIGN}"),
    "flags as numbers": TABLE.replace("True", "1.0").replace("False", "0"),
    "lists": printed(list),
    "tuples": printed(tuple),
    "NumPy's str": printed(np.array),
    "NumPy's repr": printed(lambda seen: repr(np.float32(seen))),
    "NumPy's scalars": printed(lambda seen: list(np.float32(seen))),
    "spaces": printed(lambda seen: " ".join(map(str, seen))),
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_as_people_save_them(kind):
    dataset = read("play.csv", TABLES[kind])
    assert_is_right(dataset)
    assert "  not read: player" in dataset.account


def packed(rows):
    return base64.b64encode(pa.compress(pickle.dumps(np.array(rows)), "lz4")).decode()


EPISODES = [FRAME[:2].to_dict("list"), FRAME[2:].to_dict("list")]
DOCUMENTS = {
    "lines": lines(ROWS),
    "wrapped": json.dumps({"transitions": ROWS}),
    "pandas": FRAME.to_json(),
    "columns and more": json.dumps(FRAME.to_dict("list") | {"env": "Pendulum-v1"}),
    "text": lines({name: str(value) for name, value in row.items()} for row in ROWS),
    "other spellings": lines([ROWS[0], {name.upper(): value for name, value in ROWS[1].items()}, *ROWS[2:]]),
    "keyed": lines(row | {"obs": {"z": row["obs"][2], "a": row["obs"][:2]}} for row in ROWS),
    "RLlib's batches": lines(episode | {"obs": packed(episode["obs"])} for episode in EPISODES),
    "episodes": lines(
        {"obs": seen.tolist(), "acts": episode["action"], "rews": episode["reward"], "terminal": True}
        for episode, seen in zip(EPISODES, np.split(SEEN, 2), strict=True)
    ),
}


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_json_as_people_save_it(kind):
    assert_is_right(read("play.json", DOCUMENTS[kind]))


def test_a_table_with_names_of_its_own():
    table = TABLE.replace("reward", "Score").replace("action", "u")
    with pytest.raises(BadInput, match=r"no header with .*Score.*--columns"):
        read("play.csv", table)
    assert_is_right(read("play.csv", table, columns="rewards=score actions=u"))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "line 5: 'reward' has a missing value"),
        ("n/a", "line 5: 'reward' cannot be read: 'n/a' stands for a missing value"),
        ("NaN", "line 5: 'reward' cannot be read"),
        ("inf", "line 5: rewards has inf"),
        ("(5)", "line 5: 'reward' has '(5)', which is not a number"),
        ("5-", "line 5: 'reward' has '5-', which is not a number"),
        ("1 000", "line 5: rewards has 2 numbers, and earlier rows 1"),
        ("[1 ... 2]", "line 5: 'reward' was cut short"),
        ("1,000", "line 5: 11 cells, and the header has 10"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(cell, message):
    with pytest.raises(BadInput, match=re.escape(f"play.csv, {message}")):
        read("play.csv", TABLE.replace("1000.0", cell))


def test_a_decimal_mark_that_nothing_shows_is_not_guessed():
    table = "obs_0;obs_1;obs_2;action;reward;done\n1;0;0;1;1{}125;1\n"
    for mark in ",.":
        with pytest.raises(BadInput, match=r"line 2: 'reward' .* may be a fraction or the whole number 1125"):
            read("play.csv", table.format(mark))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROWS[1] | {"reward": None}, "line 2: 'reward' has a missing value"),
        (ROWS[1] | {"obs": [0, None, 0]}, "line 2: 'obs' has a missing value"),
        (ROWS[1] | {"obs": [0, 0]}, "line 2: 'obs' has 2 numbers, and other rows have 3"),
        (ROWS[1] | {"done": "maybe"}, "line 2: 'done' has 'maybe'"),
        (ROWS[1] | {"action": 3}, "line 2: the action has 3, outside the bounds"),
        ({name: value for name, value in ROWS[1].items() if name != "done"}, "line 2: 'done' has a missing"),
    ],
)
def test_a_bad_row_of_json_is_named_with_its_line(row, message):
    with pytest.raises(BadInput, match=re.escape(f"play.jsonl, {message}")):
        read("play.jsonl", lines([ROWS[0], row, *ROWS[2:]]))


def test_a_fault_in_an_episode_is_named_with_its_step():
    with pytest.raises(BadInput, match="line 2, step 1: the action has 3"):
        read("play.jsonl", lines([EPISODES[0], EPISODES[1] | {"action": [0, 3]}]))
