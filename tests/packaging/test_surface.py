"""What is public is kept for ever, so it changes only on purpose."""

import re

import surface

import shoal


def test_the_public_surface_is_as_recorded():
    recorded, found = surface.RECORD.read_text().splitlines(), list(surface.lines())
    assert [line for line in recorded if line not in found] == [], "programs may rely on these"
    assert found == recorded, "if it is meant to be public, run: python tests/packaging/surface.py"


def test_the_docs_list_every_public_module():
    page = (surface.PACKAGE.parents[1] / "docs/api.md").read_text()
    modules = [line.split()[1] for line in surface.lines() if line.startswith("module ")]
    listed = set(re.findall(r"shoal[\w.]*", page))
    assert {module.removesuffix(".__main__") for module in modules} - listed == set()


def test_the_docs_list_every_name_of_the_package():
    page = (surface.PACKAGE.parents[1] / "docs/api.md").read_text()
    assert [name for name in shoal.__all__ + shoal.weights.__all__ if f"{name}`" not in page] == []


def test_every_name_of_the_package_loads():
    assert all(hasattr(shoal, name) for name in shoal.__all__)
