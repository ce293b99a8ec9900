"""Meshes in environments that the real uv builds."""

import os
import subprocess
import sys

import pytest
from prelude import Actor, raised, spawn
from test_env_command import Shop, snapshot

import shoal
from shoal import weights


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return Shop(tmp_path, monkeypatch)


def test_a_build_is_killed_halfway_and_then_a_package_is_added(shop, drive):
    shop.gated()
    shop.wheel("added")

    @drive
    def driver():
        def prefix_with(*packages):
            mesh = spawn(8, python=shoal.Environment(packages))

            def look():
                return [__import__(name) for name in packages] and sys.prefix

            (prefix,) = set(mesh.all(Actor.run)(look).result())
            return os.path.basename(prefix)

        try:
            prefix_with("gated")
        except shoal.Error:
            print("failed", flush=True)
        input()
        print(prefix_with("gated"), prefix_with("gated"), prefix_with("gated", "added"))

    shop.wait_for_build(driver).parent().kill()
    driver.expect("failed")
    assert len(shop.builds()) == 1
    assert all(name.endswith((".partial", ".lock")) for name in shop.contents())

    shop.gate.touch()
    driver.send()
    first, again, added = driver.finish().split()
    assert first == again != added
    assert shop.contents() == sorted([first, added])
    assert len(shop.builds()) == 3


def test_a_failed_build_shows_uvs_error_once_and_leaves_nothing(shop, drive):
    @drive
    def driver():
        spawn(8, python=shoal.Environment(["absent"])).all(Actor.run)(os.getpid).result()

    shown = driver.finish(1) + driver.raw_stderr
    assert shown.count("No solution found") == 1, shown
    assert shop.contents() == []


def test_workers_are_preparing_while_it_builds_and_then_hold_it(shop, drive):
    shop.gated()

    @drive
    def driver():
        mesh = spawn(2, python=shoal.Environment(["gated"]))
        input()
        print(*[worker.phase for worker in mesh.status()], flush=True)
        mesh.all(Actor.run)(os.getpid).result()
        subprocess.run([sys.executable, "-m", "shoal", "env", "prune", "--all"])

    shop.wait_for_build(driver)
    driver.send()
    driver.expect("preparing preparing")
    shop.gate.touch()
    assert driver.finish() == "Removed 0, kept 1 (1 in use).\n"


def test_a_project_gets_its_extras_and_none_of_the_drivers_packages(shop, check):
    project = shop.project()
    before = snapshot(project)

    @check
    def program():
        from importlib.util import find_spec

        mesh = spawn(python=shoal.Environment(project=str(project), extras=["fast"]))

        def look():
            return [name for name in ("base", "fast", "docs", "tool", "pytest") if find_spec(name)]

        assert mesh.one(Actor.run)(look).result() == ["base", "fast"]

    assert snapshot(project) == before


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1.26 has no wheels for this Python")
def test_meshes_with_conflicting_numpys_exchange_batches_and_weights(check, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_ENVIRONMENTS_DIR", str(tmp_path))

    @check
    def program(cluster):
        import warnings

        import numpy as np

        def batch():
            return {
                "tokens": np.arange(6000).reshape(6, 1000),
                "names": np.array(list("abcdef")),
                "objects": np.array([{"n": np.int32(n), "a": np.ones(n)} for n in range(6)], dtype=object),
                "records": np.array([(n, n / 2) for n in range(6)], dtype=[("a", "i4"), ("b", "f8")]),
                "masked": np.ma.masked_less(np.arange(6), 2),
                "scalars": [np.float32(1.5), np.bool_(True), np.str_("x"), np.int64(7), np.float64(2), None],
            }

        def described(value):
            if isinstance(value, dict):
                return {name: described(item) for name, item in value.items()}
            if isinstance(value, list):
                return [described(item) for item in value]
            if isinstance(value, np.ndarray | np.generic):
                return type(value).__name__.rstrip("_"), str(value.dtype), described(value.tolist())
            return value

        class Role:
            table = np.arange(3)  # travels with the class

            def __init__(self):
                warnings.simplefilter("error")
                self.matrix = np.zeros((4, 3), "float32")

            def run(self, function, *args):
                return function(*args)

            def echo(self, rows):
                return rows

            def fail(self):
                raise KeyError(np.arange(3))

            def fill(self, value):
                self.matrix[:] = value * self.table

            def weights(self):
                return {"matrix": self.matrix}

        old = cluster.spawn(Role, 2, python=shoal.Environment(["numpy==1.26.4"]))()
        new = cluster.spawn(Role, 3, python=shoal.Environment(["numpy>=2,<3"]))()
        versions = [mesh[0].one(Role.run)(lambda: np.__version__[:2]).result() for mesh in (old, new)]
        assert versions == ["1.", "2."]

        expected = described(batch())
        for value, (source, target) in enumerate([(old, new), (new, old)], 1):
            made = source[0].one(Role.run)(batch)
            assert described(made.result()) == expected
            assert target[0].one(Role.run)(described, shoal.after(made)).result() == expected
            assert target[0].one(Role.run)(described, batch()).result() == expected

            pieces = target.all(Role.run)(described, shoal.rows(made)).result()
            for name in ("tokens", "names", "objects", "records", "masked"):
                assert [row for piece in pieces for row in piece[name][2]] == expected[name][2]
            joined = source.map(Role.echo)(batch())
            assert described(target.map(Role.echo)(joined).result()) == expected

            assert raised(KeyError, source[0].one(Role.fail)().result).args[0].tolist() == [0, 1, 2]

            source.all(Role.fill)(value)
            weights.connect(source, Role.weights, target, Role.weights).push()
            for received in target.all(Role.weights)().result():
                assert received["matrix"].tolist() == [[0, value, 2 * value]] * 4
