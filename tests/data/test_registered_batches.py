"""Users' own batch classes."""

import subprocess
import sys

import numpy as np
import pytest
from data_actors import Proto, Runner
from scripting import script_of

import shoal
from shoal import PerRank, after, rows


@pytest.fixture(scope="module")
def mesh(cluster):
    shoal.register_batch(Proto, lambda batch: (batch.columns, batch.meta), lambda parts: Proto(*parts))
    return cluster.spawn(Runner, 3)()


def test_a_registered_class_is_cut_and_joined(mesh):
    batch = Proto({"x": np.arange(4)}, {"lr": 0.5})
    pieces = mesh.all(Runner.echo)(rows(batch)).result()
    assert [piece.columns["x"].tolist() for piece in pieces] == [[0, 1], [2], [3]]
    assert pieces[2].meta == {"lr": 0.5}

    joined = mesh[:2].map(Runner.echo)(rows(batch, uneven="pad", cost="0.x")).result()
    assert joined.columns["x"].tolist() == [0, 1, 2, 3]
    assert joined.meta == {"lr": PerRank([0.5, 0.5])}


@pytest.mark.parametrize("marker", [after, rows])
def test_a_worker_that_never_cut_rows_joins_a_registered_class(cluster, mesh, marker):
    made = mesh.map(Runner.apply)([1, 2, 3], lambda piece: Proto(piece, {}))
    fresh = cluster.spawn(Runner)()
    assert fresh.all(Runner.apply)(marker(made), lambda batch: batch.columns).result() == [[1, 2, 3]]
    fresh.stop()


def test_a_class_that_cannot_be_imported(mesh):
    class Local:
        def __init__(self, items):
            self.items = items

    with pytest.raises(ValueError, match="register_batch"):
        mesh.map(Runner.echo)(Local([1]))

    shoal.register_batch(Local, lambda batch: batch.items, Local)
    doubled = mesh.map(Runner.apply)(Local([1, 2, 3]), lambda piece: Local(piece.items * 2))
    joined = mesh[:2].map(Runner.echo)(doubled).result()
    assert type(joined) is Local
    assert joined.items == [1, 1, 2, 2, 3, 3]


def test_a_class_from_main():
    def program():
        class Batch:
            def __init__(self, items):
                self.items = items

        class Doubler:
            def double(self, batch):
                assert isinstance(batch, Batch)
                return Batch([2 * item for item in batch.items])

        shoal.register_batch(Batch, lambda batch: batch.items, Batch)
        with shoal.start() as cluster:
            double = cluster.spawn(Doubler, 2)().map(Doubler.double)
            result = double(double(Batch([1, 2, 3]))).result()
            print(type(result) is Batch, result.items)

    done = subprocess.run(
        [sys.executable, "-c", script_of(program)], capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr) == ("True [4, 8, 12]\n", "")


def test_hooks_must_be_functions():
    with pytest.raises(TypeError, match="a class and two functions"):
        shoal.register_batch(Proto, None, None)
