"""What can be checked without compiling."""

import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_base_install_needs_only_cloudpickle():
    assert [Requirement(line).name for line in PYPROJECT["project"]["dependencies"]] == ["cloudpickle"]


def test_no_dependency_is_pinned_or_capped():
    project = PYPROJECT["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for line in group:
            assert {clause.operator for clause in Requirement(line).specifier} <= {">=", "!="}, line


def test_the_makefile_builds_with_the_declared_requirements():
    listed = (ROOT / "requirements/build.txt").read_text().splitlines()
    assert set(PYPROJECT["build-system"]["requires"]) <= set(listed)


def test_the_sdist_holds_every_source_and_nothing_built(clone, tmp_path):
    command = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, clone]
    subprocess.run(command, check=True)
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = subprocess.check_output(["git", "ls-files", "src", "python"], cwd=clone, text=True).split()
    assert {"CMakeLists.txt", "LICENSE", "README.md", *sources} <= names
    assert not [name for name in names if name.endswith((".so", ".pyc", "shoal-agent"))]
