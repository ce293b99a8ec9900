"""The reader of rows and of numbers that the recipes share."""

import json
import re
from decimal import Decimal

import pytest

from shoal.recipes import BadInput
from shoal.recipes._tables import decimal_mark, read_number, read_rows

ROWS = [{"prompt": "Café, s'il vous plaît", "answer": "1"}, {"prompt": "b", "answer": "2"}]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
TABLE = "prompt;answer\r\nCafé, s'il vous plaît;1\r\nb;2\r\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows((tmp_path / name).relative_to(tmp_path), ["prompt"], **options))

    return read


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        {"data": ROWS},
        {"version": 1, "authors": [{"name": "a"}], "examples": ROWS},
        {"result": {"count": 2, "items": ROWS}},
        {"schema": {"fields": [{"name": "prompt"}]}, "data": ROWS},
        COLUMNS,
        {"data": COLUMNS},
        {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()},
        dict(enumerate(ROWS)),
        {"columns": list(COLUMNS), "index": [0, 1], "data": [list(row.values()) for row in ROWS]},
    ],
)
def test_a_table_in_one_json_document(read, document, indent):
    assert [row.columns for row in read("a.json", json.dumps(document, indent=indent))] == ROWS


@pytest.mark.parametrize(("indent", "between"), [(None, "\n"), (None, ",\n"), (None, "\n\ufeff"), (2, "\n")])
def test_objects_that_follow_each_other(read, indent, between):
    text = between.join(json.dumps(row, indent=indent) for row in ROWS)
    assert [row.columns for row in read("a.jsonl", text)] == ROWS


def test_one_line_is_one_row_whatever_it_holds(read):
    row = {"prompt": [{"role": "user", "content": "a"}], "answer": ["1"]}
    assert [row.columns for row in read("a.jsonl", json.dumps(row))] == [row]


def test_what_lies_beside_the_rows_is_named(read, capsys):
    read("a.json", json.dumps({"system": "Be brief.", "data": ROWS}))
    assert "the rows are under 'data'. Not read: 'system'" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("above", ["", "sep=;\r\n"])
def test_a_table_from_excel(read, encoding, above):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    rows = read("a.csv", (mark + above + TABLE).encode(encoding))
    assert [(row.columns, row.delimiter) for row in rows] == [(row, ";") for row in ROWS]


def test_a_code_page_does_not_matter_to_numbers(read):
    rows = read("a.csv", TABLE.encode("cp1252"), only_numbers=True)
    assert [row.columns["answer"] for row in rows] == ["1", "2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            TABLE.encode("cp1252"),
            "line 2: not UTF-8 text (byte 0xe9). It may be in a Windows code page",
        ),
        ("a.xlsx", "", "it is a workbook"),
        ("a.csv", "text,answer\na,1", "(found 'text,answer'). Add one, or name it"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2', "line 2: unexpected end of data"),
        ("a.csv", 'prompt,answer\n"a "b" c\nd, e\nf",1', "line 2: ',' expected"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "has rows under each of 'train', 'test'"),
        ("a.json", json.dumps({"data": []}), "has no rows"),
        ("a.json", json.dumps(ROWS)[:-1], "the array is never closed"),
        ("a.json", json.dumps(ROWS) * 2, "there is more after the array's end"),
        ("a.json", json.dumps({"data": ROWS}, indent=1).replace('"b"', "b"), "line 8: not valid JSON"),
    ],
)
def test_damage_that_no_skipping_mends(read, name, content, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(name, content, malformed=[], advice="name it")


@pytest.mark.parametrize(
    ("name", "text", "messages"),
    [
        (
            "a.csv",
            'prompt,answer\na,1\nb,c,2\nd\n"e" f,3\nprompt,answer\nz,4\n',
            ["3: 3 cells", "4: 1 cells", "5: ',' expected", "6: the header again"],
        ),
        (
            "a.jsonl",
            '{"prompt": "b\n{"prompt": "a"}\n5\n{"prompt": 1, "prompt": 2}\n{"prompt": "z"}',
            ["1: not valid JSON", "3: not a JSON object", "4: the key 'prompt' is there twice"],
        ),
        ("a.json", '[{"prompt": "a"},\nnull,\n{"prompt": "z"},\n]', ["2: not a JSON object"]),
    ],
)
def test_malformed_rows_are_all_listed_or_the_first_is_raised(read, name, text, messages):
    found = []
    assert [row.columns["prompt"] for row in read(name, text, malformed=found)] == ["a", "z"]
    for message, start in zip(found, messages, strict=True):
        assert message.startswith(f"{name}, line {start}")
    with pytest.raises(BadInput, match=re.escape(found[0])):
        read(name, text)


@pytest.mark.parametrize(
    ("cell", "delimiter", "mark", "value"),
    [
        ("1,125", ",", None, "1125"),
        ("1,125", None, None, "1125"),
        ("1,125", ";", ",", "1.125"),
        ("1,125", ";", ".", "1125"),
        ("1.125", ";", ",", "1125"),
        ("1.125", "\t", None, "1.125"),
        ("0,125", ";", None, "0.125"),
        ("2,5", ";", None, "2.5"),
        ("2,5", "\t", None, "2.5"),
        ("2,5", ",", ",", "2.5"),
        ("2.5", ";", None, "2.5"),
        ("1.234,5", ";", None, "1234.5"),
        ("1\u00a0234,5", ";", None, "1234.5"),
        ("1'234.5", ";", None, "1234.5"),
        ("1,234,567", ";", None, "1234567"),
        ("1E+06", ",", None, "1000000"),
        ("1,5E-03", ";", None, "0.0015"),
        (" \u2212.5 ", None, None, "-0.5"),
        ("\uff11\uff0e\uff15", ",", None, "1.5"),
        ("12345678901234567890123456789012", None, None, "12345678901234567890123456789012"),
    ],
)
def test_numbers_as_people_type_them(cell, delimiter, mark, value):
    assert read_number(cell, delimiter, mark) == Decimal(value)


@pytest.mark.parametrize(
    "cell", ["2,5", "1,2,3", "2\u00b2", "1 234", "1_000", "Na", "e5", "-", ".", "", "1e9999"]
)
def test_text_that_is_no_number(cell):
    assert read_number(cell, ",") is None


@pytest.mark.parametrize(
    ("cell", "delimiter", "message"),
    [
        ("1,125", ";", "'1,125' may be a fraction or the whole number 1125. Write 1.1250 or 1125"),
        ("-1.125", ";", "Write -1.1250 or -1125"),
        ("1,125", "\t", "may be a fraction"),
        ("n/a", ",", "'n/a' stands for a missing value"),
        ("#DIV/0!", None, "stands for a missing value"),
    ],
)
def test_a_cell_that_must_not_be_guessed(cell, delimiter, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read_number(cell, delimiter)


def test_neighbours_show_the_decimal_mark():
    assert decimal_mark(["1,125", "2,5", "7", "Paris"]) == ","
    assert decimal_mark(["1,125", "2.5"]) == "."
    assert decimal_mark(["1,125", "7"]) is None
    assert decimal_mark(["2,5", "2.5"]) is None
