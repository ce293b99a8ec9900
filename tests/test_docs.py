"""The Python blocks of a page are one program, which must run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_blocks(page, folder):
    """Returns the program and its output."""
    program = "\n".join(re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S))
    assert program, f"{page} has no Python blocks"
    (folder / "page.py").write_text(program)
    ran = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    return program, ran.stdout


def test_the_readme_runs(tmp_path):
    run_blocks("README.md", tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "docs/tutorial.md",
        "docs/calls.md",
        "docs/recovery.md",
        "docs/weights.md",
        "docs/roles.md",
        "docs/profiling.md",
    ],
)
def test_a_page_prints_what_its_comments_say(page, tmp_path):
    program, output = run_blocks(page, tmp_path)
    assert output.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", program, re.M)
