import glob
import importlib.util
import os
import shutil
import subprocess
import sys
import venv

import pytest
from probes import ask, variables
from scripting import script_of

import shoal
from shoal._serde.pickling import dumps_in_band


@pytest.fixture
def bare(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare"


def another_version():
    names = [f"python3.{minor}" for minor in (11, 12, 13) if minor != sys.version_info.minor]
    installed = [path for name in names for path in glob.glob(f"{sys.base_prefix}/../*/bin/{name}")]
    for path in filter(None, [*installed, *map(shutil.which, names)]):
        if subprocess.run([path, "-c", "import venv"], capture_output=True, check=False).returncode == 0:
            return path
    return pytest.skip("needs a second version of Python")


def test_an_interpreter_with_nothing_installed_borrows_shoal_and_nothing_else(spawn, bare):
    mesh = spawn(python=bare)
    assert ask(mesh, lambda: sys.prefix) == [str(bare)]
    assert ask(mesh, lambda: importlib.util.find_spec("pytest")) == [None]
    assert ask(mesh, lambda: lambda: 5)[0]() == 5
    assert variables(mesh, "PATH")[0].startswith(f"{bare}/bin:")


def test_the_drivers_own_interpreter_keeps_its_packages(spawn):
    assert ask(spawn(python=sys.executable), lambda: importlib.util.find_spec("pytest").origin) == [
        pytest.__file__
    ]


def test_pythonpath_brings_a_worker_its_own_packages_but_no_others(spawn, bare, monkeypatch):
    (own,) = map(str, bare.glob("lib/*/site-packages"))
    other = f"{bare}-other/site-packages"
    monkeypatch.setattr(sys, "path", [own, other, *sys.path])
    monkeypatch.setenv("PYTHONPATH", f"{own}:{other}")
    (path,) = ask(spawn(python=bare), lambda: sys.path)
    assert (own in path, other in path) == (True, False)


@pytest.mark.parametrize(("method", "preload"), [("spawn", []), ("spawn", ["json"]), ("forkserver", [])])
def test_a_workers_fresh_children_borrow_shoal_too(spawn, bare, method, preload):
    def check_imports():
        from importlib.util import find_spec

        import cloudpickle  # noqa: F401

        import shoal._core  # noqa: F401

        assert not find_spec("pytest")

    code = script_of(check_imports)

    def start_child():
        import multiprocessing

        child = multiprocessing.get_context(method).Process(target=exec, args=[code])
        child.start()
        child.join()
        return child.exitcode

    assert ask(spawn(python=bare, preload=preload), start_child) == [0]


def test_the_driver_never_imports_a_class_given_by_name(spawn, bare):
    (packages,) = bare.glob("lib/*/site-packages")

    def only_there():
        class Role:
            def where(self):
                return __file__

    (packages / "only_there.py").write_text(script_of(only_there))
    mesh = spawn(actor="only_there:Role", python=bare / "bin" / "python")
    assert mesh.one("where")().result() == os.fspath(packages / "only_there.py")
    assert "only_there" not in sys.modules


def test_another_version_without_its_own_shoal_says_so(spawn, tmp_path):
    subprocess.run([another_version(), "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(
        shoal.WorkerDied, match=r"and the driver is cpython-3\d+, so it needs its own install"
    ):
        spawn(2, python=tmp_path).ready()


def test_bytecode_from_another_version_is_refused(monkeypatch):
    import pickle

    pickled = dumps_in_band(lambda: None)
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    with pytest.raises(shoal.Error, match="give a class by name"):
        pickle.loads(pickled)
