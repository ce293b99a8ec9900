"""A page's programs run, its links lead somewhere, and its commands exist."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shoal._cli import make_parser

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def blocks_of(page, language):
    return [text for kind, text in BLOCK.findall((ROOT / page).read_text()) if kind == language]


def prose_of(file):
    return BLOCK.sub("", file.read_text())


def anchors_of(file):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", prose_of(file), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the repository."""
    file = ROOT / page
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose_of(file))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (file.parent / path).resolve() if path else file, anchor


def run_blocks(page, folder):
    """Returns the program and its output."""
    program = "\n".join(blocks_of(page, "python"))
    assert program, f"{page} has no Python blocks"
    (folder / "page.py").write_text(program)
    ran = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    errors = re.sub(r"^shoal: starting .*\n", "", ran.stderr, flags=re.M)  # a busy machine's slow starts
    assert (ran.returncode, errors) == (0, "")
    return program, ran.stdout


def test_the_readme_runs(tmp_path):
    run_blocks("README.md", tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "docs/tutorial.md",
        "docs/calls.md",
        "docs/pools.md",
        "docs/recovery.md",
        "docs/weights.md",
        "docs/roles.md",
        "docs/profiling.md",
        "docs/dashboard.md",
    ],
)
def test_a_page_prints_what_its_comments_say(page, tmp_path):
    program, output = run_blocks(page, tmp_path)
    assert output.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", program, re.M)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:/|\.pyi?|\.cpp|\.h))`", prose_of(ROOT / "docs/architecture.md"))
    roots = [ROOT, ROOT / "python/shoal", ROOT / "src/shoal"]
    assert len(named) > 50
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_the_tests_that_the_traps_name_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)", prose_of(ROOT / "docs/testing.md"))
    assert len(named) > 14
    files = {file: path.read_text() for file, _ in named if (path := ROOT / "tests" / file).exists()}
    assert [(file, name) for file, name in named if f"def {name}(" not in files.get(file, "")] == []


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links_of(page) if file != ROOT / page}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in linked] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_make_targets_exist(page):
    for line in "".join(blocks_of(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["shoal"]:
            make_parser().parse_args(words[1:])
    targets = " ".join(re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.M)).split()
    named = re.findall(r"`make\s([a-z-]+)", prose_of(ROOT / page))
    named += re.findall(r"^(?:\S+=\S+ )?make ([a-z-]+)", "".join(blocks_of(page, "sh")), re.M)
    assert set(named) - set(targets) == set()
