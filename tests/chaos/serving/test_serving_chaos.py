"""A short run of chaos over pools and queues, a long one, and proof that each of its checks can fail."""

import contextlib
import os

import pytest

from ..run import Violation
from ..stage import Stage
from .__main__ import main
from .ledger import Ledger, complaints
from .run import ServingRun


def test_a_short_run(capsys):
    assert main(["--seed=4684", "--faults=18"]) == 0  # 14 kinds, on test hosts if there can be any
    assert "18 faults passed" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_thousand_faults():
    assert main(["--faults=1000"]) == 0


SOUND = [
    ("ran", "key/0", 0, 100),
    ("returned", "key/0", 1),
    ("failed", "key/1", "KeyMoved", False),
    ("ran", "key/2", 0, 101),
    *[("put", item) for item in ("taken", "lost", "in hand")],
    ("reading", "first", 4),
    ("took", "first", ["taken"]),
    ("reading", "second", 1),
    ("lost", 1),
    ("pushed", "pool", 1, 70, 5.0),
    ("served", "pool", 100, 4.0, 0, [0]),
    ("served", "pool", 100, 4.0, 1, [70]),
]


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        (("ran", "key/2", 0, 101), "run twice"),
        (("returned", "key/2", 2), "wrong result"),
        (("failed", "key/2", "WorkerDied", False), "ran unstarted"),
        (("ran", "key/3", 0, 102), "moved unsaid"),
        (("ran", "key/-1", 0, 101), "out of order"),
        (("took", "third", ["taken"]), "taken twice"),
        (("withdrawn", "taken"), "taken though withdrawn"),
        (("put", "another"), "lost unsaid"),
        (("served", "pool", 100, 4.0, 2, [70, 71]), "torn weights"),
        (("served", "pool", 101, 6.0, 1, [71]), "unequal weights"),
        (("served", "pool", 101, 6.0, 0, [0]), "old weights"),
        (("served", "pool", 100, 4.0, 0, [0]), "old weights"),
    ],
)
def test_the_audit_finds_one_wrong_entry(tmp_path, entry, complaint):
    ledger = Ledger(tmp_path / "ledger")
    for sound in SOUND:
        ledger.write(*sound)
    assert complaints(ledger) == []
    ledger.write(*entry)
    assert [found.partition(":")[0] for found in complaints(ledger)] == [complaint]


def steal_items(run):
    run.ask(lambda program: len(program.queue.take(1).result()))
    run.stop()


def leave_a_worker(run):
    def pass_for_a_member(program):
        program.ledger.write("born", "plain", "here", os.getpid())

    run.ask(pass_for_a_member)
    run.patience = 0.5
    run.check_recovery()


def fail_unexcused(run):
    run.ask(lambda program: program.meshes["clients"].stop(wait=False))
    run.go_round()


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [(steal_items, "lost unsaid"), (leave_a_worker, "leftover processes"), (fail_unexcused, "wrong cause")],
)
def test_each_check_of_a_run_can_fail(tmp_path, sabotage, complaint):
    with contextlib.closing(ServingRun(Stage(tmp_path), 0, "local", 60)) as run:
        run.check_recovery()
        with pytest.raises(Violation, match=complaint):
            sabotage(run)
