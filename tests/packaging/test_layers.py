"""Dependencies point one way. import-linter checks Python's, but cannot see C++ or the extension."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def allowed_by_layer(cmake):
    """Each target's own folder, and those of all that it links, directly or not."""
    allowed = {}
    for name, links in re.findall(r"^shoal_layer\((\w+)([^)]*)\)", cmake, re.M):
        allowed[name] = {name}.union(*(allowed[below] for below in re.findall(r"shoal_(\w+)", links)))
    return allowed


def is_allowed(header, layers):
    if header.startswith("shoal/"):
        return header.split("/")[1] in layers and ".." not in header
    return not re.search(r"\.\.|^bindings/|nanobind|python", header, re.I)


def stray_includes(core):
    allowed = allowed_by_layer((core / "CMakeLists.txt").read_text())
    assert set(allowed) == {folder.name for folder in core.iterdir() if folder.is_dir()}
    return [
        f"{file.relative_to(core)} includes {header}"
        for layer, layers in allowed.items()
        for file in sorted((core / layer).rglob("*.*"))
        for header in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', file.read_text(), re.M)
        if not is_allowed(header, layers)
    ]


def test_each_folder_of_the_core_includes_only_what_it_links():
    assert stray_includes(ROOT / "src/shoal") == []


@pytest.mark.parametrize(
    "header",
    ["shoal/top/a.h", "shoal/beside/a.h", "../top/a.h", "Python.h", "nanobind/nanobind.h", "bindings/gil.h"],
)
def test_a_stray_include_is_found(header, tmp_path):
    layers = {"base": "", "low": "shoal_base", "beside": "shoal_base", "mid": "shoal_low", "top": "shoal_mid"}
    for name in layers:
        (tmp_path / name).mkdir()
    (tmp_path / "CMakeLists.txt").write_text("".join(f"shoal_layer({a} {b})\n" for a, b in layers.items()))
    (tmp_path / "mid/a.h").write_text(f'#include <vector>\n#include "shoal/base/a.h"\n#include <{header}>\n')
    assert stray_includes(tmp_path) == [f"mid/a.h includes {header}"]


@pytest.mark.parametrize("part", ["recipes", "integrations"])
def test_the_extension_is_out_of_reach_of(part):
    files = list((ROOT / "python/shoal" / part).rglob("*.py"))
    assert files
    assert [file for file in files if re.search(r"\b_core\b", file.read_text())] == []
