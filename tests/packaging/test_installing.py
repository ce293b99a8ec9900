"""Shoal as a user gets it: compiled from scratch, in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from scripting import script_of

import shoal

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def make_a_call():
    class Actor:
        def add(self, number):
            return number + int(os.environ["RANK"])

    assert shoal.__file__.startswith(sys.prefix), shoal.__file__
    with shoal.start() as cluster:
        print(cluster.spawn(Actor, 2)().all(Actor.add)(40).result())


class Environment:
    """A virtual environment with nothing in it, not even pip."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.bin = folder / "venv/bin"
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        [self.packages] = folder.glob("venv/lib/python*/site-packages")

    def run(self, program, *arguments, status=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [program, *arguments], cwd=self.folder, env=variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def pip(self, *arguments):
        return self.run(sys.executable, "-m", "pip", "--python", self.bin / "python", *arguments).stdout

    def assert_shoal_makes_a_call(self):
        assert self.run(self.bin / "python", "-c", script_of(make_a_call)).stdout == "[40, 41]\n"

    def borrow_the_llm_extra(self):
        """Torch is too large to install again. The environment's own packages still come first."""
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Each source file is compiled alone, which other builds do not try."""
    alone = "--config-setting=cmake.define.CMAKE_UNITY_BUILD=OFF"
    return build("--wheel", clone, tmp_path_factory.mktemp("wheel"), alone)


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    return build("--sdist", clone, tmp_path_factory.mktemp("sdist"))


@pytest.fixture
def git_url(clone):
    return f"git+{clone.as_uri()}"


def build(kind, source, folder, *options):
    subprocess.run([sys.executable, "-m", "build", kind, *options, "--outdir", folder, source], check=True)
    [built] = folder.iterdir()
    return built


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in (*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")):
        # A pyenv shim is on the path even when it refuses to run.
        if python and subprocess.run([python, "-V"], capture_output=True, check=False).returncode == 0:
            return python
    pytest.skip(f"Python {version} is neither on the path nor in pyenv")


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_an_install_makes_a_call_and_trains(source, request, tiny_model, prompt_file, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", request.getfixturevalue(source))
    environment.assert_shoal_makes_a_call()

    environment.borrow_the_llm_extra()
    flags = ["--model", tiny_model, "--data", prompt_file, "--steps=2", "--max-new-tokens=2", "--out=trained"]
    assert "step 2/2" in environment.run(environment.bin / "shoal", "grpo", *flags).stdout
    assert (tmp_path / "trained/model/model.safetensors").exists()


def test_the_wheel_has_every_file_of_the_dashboard(wheel, clone):
    static = {
        f"shoal/_apps/dashboard/static/{path.name}"
        for path in clone.glob("python/shoal/_apps/dashboard/static/*")
    }
    assert "shoal/_apps/dashboard/static/index.html" in static <= set(zipfile.ZipFile(wheel).namelist())


def test_the_base_install_is_small_and_names_the_missing_extra(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", wheel)
    installed = json.loads(environment.pip("list", "--format=json"))
    assert {package["name"] for package in installed} == {"cloudpickle", "shoal"}
    assert sum(file.stat().st_size for file in environment.packages.rglob("*")) < 10 * 2**20
    assert {"py.typed", "_core.pyi"} <= {file.name for file in (environment.packages / "shoal").iterdir()}

    refusal = environment.run(environment.bin / "shoal", "grpo", status=2)
    [line] = (refusal.stdout + refusal.stderr).splitlines()
    assert "shoal[llm]" in line


@pytest.mark.parametrize("version", sorted({"3.11", "3.12", "3.13"} - {sysconfig.get_python_version()}))
def test_other_versions_of_python(version, sdist, tmp_path):
    environment = Environment(tmp_path, find_python(version))
    environment.pip("install", sdist)
    environment.assert_shoal_makes_a_call()


def test_the_oldest_requirements_are_enough(clone, tmp_path):
    pyproject = tomllib.loads((clone / "pyproject.toml").read_text())
    requirements = pyproject["build-system"]["requires"] + pyproject["project"]["dependencies"]
    environment = Environment(tmp_path)
    environment.pip("install", "cmake", "ninja", *(line.replace(">=", "==") for line in requirements))
    environment.pip("install", "--no-build-isolation", clone)
    environment.assert_shoal_makes_a_call()
