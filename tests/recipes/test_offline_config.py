"""Config files as people type them."""

import re

import pytest

from shoal.recipes import BadInput
from shoal.recipes._config import read_config
from shoal.recipes.offline import Options


def test_words_in_any_case_or_in_quotes_and_lists(tmp_path):
    (path := tmp_path / "a.yaml").write_text('algo: BC\nin-order: "True"\ncolumns: ["obs=x,y", action=u]\n')
    assert read_config(path, Options) == {"algo": "bc", "in_order": True, "columns": ("obs=x,y", "action=u")}


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.yaml", "steps:\u00a02\nlr: 1", r"a no-break space in 'steps:\xa02'"),
        ("a.toml", "lr = 1\nalgo = bc", "The line is 'algo = bc'"),
        ("a.json", "// mine\n{}", "The line is '// mine'"),
    ],
)
def test_a_line_that_cannot_be_parsed_is_shown(tmp_path, name, text, line):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(BadInput, match=re.escape(line)):
        read_config(tmp_path / name, Options)
