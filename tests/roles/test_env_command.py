"""`shoal env`, and through it the builds themselves: real uv, on packages that the tests make."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from prelude import step, wait_for
from scripting import script_of

from shoal._venvs.spec import Environment
from shoal._venvs.store import interpreter_of, key_of
from shoal._venvs.use import RECORD, hold

BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Shop:
    """An index and a store of the test's own."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.store, self.index, self.gate = folder / "the store", folder / "index", folder / "gate"
        self._log = folder / "builds"
        self.index.mkdir()
        self._log.touch()
        monkeypatch.setenv("SHOAL_ENVIRONMENTS_DIR", str(self.store))
        monkeypatch.setenv("UV_FIND_LINKS", str(self.index))
        monkeypatch.setenv("UV_OFFLINE", "1")
        monkeypatch.setenv("UV_NO_CACHE", "1")  # so that each build runs the backend, and can be counted
        monkeypatch.setenv("TMPDIR", str(folder))  # where a killed uv leaves that cache

    def wheel(self, name, version="1", *, folder=None, files=None):
        path = (folder or self.index) / f"{name}-{version}-py3-none-any.whl"
        info = f"{name}-{version}.dist-info"

        def module():
            def main():
                print(version)

        files = (files or {f"{name}.py": script_of(module)}) | {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        }
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)
            wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"]))
        return str(path)

    def backend(self, wheel):
        log, gate = str(self._log), str(self.gate)

        def backend():
            def build_wheel(folder, config_settings=None, metadata_directory=None):
                with open(log, "a") as file:
                    print(os.getpid(), file=file)
                wait_for(gate)
                return os.path.basename(shutil.copy(wheel, folder))

            def build_editable(*args, **options):
                return build_wheel(*args, **options)

        return script_of(backend)

    def gated(self):
        """Offers the package `gated`, whose build waits until the gate's file exists."""
        files = {
            "pyproject.toml": f'[project]\nname = "gated"\nversion = "1"\n{BUILD_SYSTEM}',
            "backend.py": self.backend(self.wheel("gated", folder=self.folder)),
        }
        with tarfile.open(self.index / "gated-1.tar.gz", "w:gz") as archive:
            for name, text in files.items():
                entry = tarfile.TarInfo(f"gated-1/{name}")
                entry.size = len(text.encode())
                archive.addfile(entry, io.BytesIO(text.encode()))

    def project(self, rest="", name="project"):
        """Needs `base`, and `fast` or `docs` as extras; `tool` is for development."""
        for package in ("base", "fast", "docs", "tool"):
            self.wheel(package)
        folder = self.folder / name
        folder.mkdir(parents=True)
        (folder / "pyproject.toml").write_text(
            'dependency-groups = { dev = ["tool"] }\n[project]\nname = "mine"\nversion = "1"\n'
            'dependencies = ["base"]\noptional-dependencies = { fast = ["fast"], docs = ["docs"] }\n' + rest
        )
        return folder

    def builds(self):
        return [int(pid) for pid in self._log.read_text().split()]

    def wait_for_build(self, driver):
        """Returns uv, once it is at the gate."""
        while not self.builds():
            assert driver.process.poll() is None, driver.stderr
            time.sleep(0.01)
        return psutil.Process(self.builds()[0]).parent()

    def contents(self):
        return sorted(os.listdir(self.store))


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return Shop(tmp_path, monkeypatch)


def env(*arguments, code=0):
    """Returns the output, or if it is to fail, the error."""
    ran = subprocess.run([sys.executable, "-m", "shoal", "env", *arguments], capture_output=True, text=True)
    assert ran.returncode == code, ran.stderr
    assert (ran.stdout if code else ran.stderr) == ""
    assert "Traceback" not in ran.stderr
    return (ran.stderr if code else ran.stdout).strip()


def prefix_of(interpreter):
    return Path(interpreter).parents[1]


def installed(interpreter):
    return sorted(path.stem for path in prefix_of(interpreter).glob("lib/*/site-packages/*.dist-info"))


def lock(project):
    subprocess.run([sys.executable, "-m", "uv", "lock", "-q", "-p", sys.executable], cwd=project, check=True)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_build_is_the_one_that_a_program_would_use(shop, monkeypatch):
    shop.wheel("one")
    local = shop.wheel("two", "2", folder=shop.folder)
    monkeypatch.chdir(shop.folder)
    interpreter = env("build", "one", os.path.basename(local))
    assert interpreter == interpreter_of(str(shop.store), Environment([Path(local), "one"])._specification())
    assert installed(interpreter) == ["one-1", "two-2"]
    assert os.path.samefile(interpreter, sys.executable)
    assert list(prefix_of(interpreter).glob("lib/*/site-packages/__pycache__/one.*.pyc"))
    assert subprocess.check_output([prefix_of(interpreter) / "bin" / "two"], text=True) == "2\n"
    assert shop.contents() == [prefix_of(interpreter).name]


def test_the_key_follows_all_that_decides_the_result(shop, monkeypatch):
    project, local = shop.project(), shop.wheel("local")
    environment = Environment([local], project=project)
    keys = []

    def note(environment=environment):
        keys.append(key_of(environment._specification()))

    note()
    note(Environment([local, "base"], project=project))
    note(Environment([local], project=project, extras=["fast"]))
    note(Environment([local], project=project, python="3.99"))
    for name in ("pyproject.toml", "uv.lock", ".python-version", "uv.toml", local):
        with (project / name).open("a") as file:
            file.write("\n")
        note()
    monkeypatch.setenv("UV_CONSTRAINT", str(shop.folder / "constraints"))
    for text in ("base<2", "base<3"):
        (shop.folder / "constraints").write_text(text)
        note()
    monkeypatch.setenv("UV_INDEX", "https://me:secret@index.invalid")
    note()
    assert len(set(keys)) == len(keys)
    assert "secret" not in json.dumps(environment._specification())

    (project / "code.py").touch()
    note()
    assert keys[-1] == keys[-2]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"packages": "numpy"}, TypeError, r"must be a list, such as \['numpy'\]"),
        ({"packages": [3]}, TypeError, "must hold strings"),
        ({"packages": ["--no-deps"]}, ValueError, "the option '--no-deps'"),
        ({"packages": ["a\nb"]}, ValueError, "one line"),
        ({"packages": ["./absent.whl"]}, ValueError, "does not exist"),
        ({"packages": ["."]}, ValueError, "project="),
        ({"extras": ["fast"]}, ValueError, "need a project"),
        ({"project": Path(__file__).parent}, ValueError, "pyproject.toml"),
        ({"python": 3.12}, TypeError, "a string"),
        ({"python": sys.executable}, ValueError, "a version such as"),
        ({"python": "3.9"}, ValueError, "3.11 or later"),
    ],
)
def test_bad_input_is_refused_at_once(arguments, error, text):
    with pytest.raises(error, match=text):
        Environment(**arguments)


def test_bad_usage_is_one_line(shop):
    assert env("build", "--extra", "fast", code=2).startswith("shoal env: The extras ['fast'] need a project")
    assert env("prune", "--days", "-1", code=2) == "shoal env: --days must be zero or more, not -1"


def test_a_store_that_cannot_be_made_is_named(shop):
    shop.store.touch()
    assert "SHOAL_ENVIRONMENTS_DIR" in env("build", code=1)


def test_a_missing_uv_is_named(shop, python, monkeypatch):
    monkeypatch.setenv("PATH", str(shop.index))
    driver = python("-m", "shoal", "env", "build", files={"uv.py": "raise ImportError"})
    driver.finish(1)
    assert "pip install uv" in driver.stderr


def test_racing_builds_make_one_and_a_prune_spares_it(shop, python):
    shop.gated()
    first = python("-m", "shoal", "env", "build", "gated")
    shop.wait_for_build(first)
    second = python("-m", "shoal", "env", "build", "gated")
    second.wait_for_stderr("Waiting for another process")
    assert env("list") == "No environments."
    env("prune", "--all")
    shop.gate.touch()
    interpreter = first.finish().strip()
    assert second.finish().strip() == interpreter
    assert (installed(interpreter), len(shop.builds())) == (["gated-1"], 1)


def test_uv_dies_with_a_killed_builder_and_prune_removes_the_remains(shop, python):
    shop.gated()
    builder = python("-m", "shoal", "env", "build", "gated")
    uv = shop.wait_for_build(builder)
    builder.process.kill()
    while uv in builder.processes():
        time.sleep(0.01)
    assert any(name.endswith(".partial") for name in shop.contents())
    (shop.store / "notes.lock").touch()
    env("prune")
    assert shop.contents() == ["notes.lock"]


def test_a_file_that_changes_during_the_build_fails_it(shop, python):
    shop.gated()
    project = shop.project()
    builder = python("-m", "shoal", "env", "build", "gated", "--project", str(project))
    shop.wait_for_build(builder)
    (project / "uv.toml").touch()
    shop.gate.touch()
    builder.finish(1)
    assert str(project / "uv.toml") in builder.stderr
    assert shop.contents() == []


def test_an_environment_whose_python_is_gone_is_built_again(shop):
    interpreter = env("build")
    os.unlink(interpreter)
    os.symlink(shop.folder / "gone", interpreter)
    assert env("build") == interpreter
    assert os.path.exists(interpreter)


def test_prune_keeps_the_recent_and_those_in_use(shop, python):
    old, held, recent = (prefix_of(env("build", shop.wheel(name))) for name in ("old", "held", "recent"))
    for prefix in (old, held):
        os.utime(prefix / RECORD, (0, 0))

    def program():
        hold(str(held))
        step("held")

    user = python("-c", script_of(program))
    user.expect("held")
    records = json.loads(env("list", "--json"))
    assert " ".join(records[0]) == "key interpreter python packages project extras used in_use"
    listed = [(record["key"], record["in_use"]) for record in records]
    assert listed == [(old.name, False), (recent.name, False), (held.name, True)]
    assert env("prune", "--days", "1") == "Removed 1, kept 2 (1 in use)."
    assert shop.contents() == sorted([held.name, recent.name])
    env("prune", "--all")
    assert shop.contents() == [held.name]
    user.send()
    user.finish()
    env("prune", "--all")
    assert shop.contents() == []


def test_a_projects_name_stays_text(shop):
    env("build", "--project", str(shop.project(name="red\x1b[31m")), "--extra", "fast")
    listed = env("list")
    assert "red[fast]" in listed
    assert "\x1b" not in listed


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_project_is_installed_editable_and_left_as_it_was(shop, is_locked):
    project = shop.project(BUILD_SYSTEM, name="my project")
    editable = shop.wheel("mine", folder=shop.folder, files={"mine.pth": str(project)})
    (project / "backend.py").write_text(shop.backend(editable))
    shop.gate.touch()
    if is_locked:
        lock(project)
    shop.wheel("base", "2")
    shop.wheel("more")
    before = snapshot(project)
    interpreter = env("build", "more", "--project", str(project), "--extra", "fast")
    assert installed(interpreter) == ["base-1" if is_locked else "base-2", "fast-1", "mine-1", "more-1"]
    assert snapshot(project) == before
    assert "absent" in env("build", "--project", str(project), "--extra", "absent", code=1)


def test_a_lock_is_neither_changed_nor_overruled(shop):
    project = shop.project()
    lock(project)
    shop.wheel("base", "2")
    assert "base==1" in env("build", "base==2", "--project", str(project), code=1)
    pyproject = project / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace('["base"]', '["base>=2"]'))
    before = snapshot(project)
    assert "needs to be updated" in env("build", "--project", str(project), code=1)
    assert snapshot(project) == before
    assert shop.contents() == []


def test_a_workspace_member_uses_the_roots_lock(shop):
    member = shop.project(name="root/member")
    (member.parent / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = ["mem*"]\n')
    lock(member.parent)
    shop.wheel("base", "2")
    assert installed(env("build", "--project", str(member))) == ["base-1"]


@pytest.mark.parametrize("file", ["pyproject.toml", ".python-version"])
def test_the_drivers_python_is_used_unless_the_project_excludes_it(shop, file):
    project = shop.project()
    base = (project / "pyproject.toml").read_text()

    def ask_for(version):
        text = f'{base}requires-python = ">={version}"' if file == "pyproject.toml" else version
        (project / file).write_text(text)

    ask_for(f"3.{sys.version_info.minor}")
    assert os.path.samefile(env("build", "--project", str(project)), sys.executable)
    ask_for("3.99")
    assert "3.99" in env("build", "--project", str(project), code=1)
