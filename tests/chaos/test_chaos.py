"""A short run of chaos, a long one, and proof that each of its checks can fail."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from . import faults
from .__main__ import main
from .actors import GRID
from .run import Run, Violation
from .stage import Stage


def test_a_short_run(capsys):
    assert (
        main(["--seed=30113", "--faults=13", "--routes=own"]) == 0
    )  # 11 kinds, on one host and along a chain
    shown = capsys.readouterr().out
    assert "13 faults passed" in shown
    if skipped := re.search("skipped, .*", shown):
        if os.environ.get("SHOAL_REQUIRE_HOSTS"):  # such a machine may still give no cgroup
            assert skipped[0].endswith(": out-of-memory")
        pytest.skip(f"the other faults passed, and these were {skipped[0]}")


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_a_thousand_faults():
    assert main(["--faults=1000"]) == 0


@pytest.mark.frameworks
@pytest.mark.timeout(1200)
def test_a_hundred_faults_over_nixl():
    assert main(["--faults=100", "--routes=nixl"]) == 0


def test_a_violation_is_shown_with_its_seed_its_fault_and_the_doctors_report(monkeypatch, capsys):
    monkeypatch.setattr(faults, "_death", lambda *_: "another cause")
    assert main(["--seed=5", "--faults=3", "--kinds=kill-worker", "--routes=own"]) == 1
    shown = capsys.readouterr().out
    assert "VIOLATION with --seed 5 --first-run 1, at fault 1, kill-worker:\nwrong cause" in shown
    assert "Verdict: " in shown


def test_kinds_that_cannot_be_had_are_named(monkeypatch, capsys):
    monkeypatch.setattr("chaos.stage._may_unshare", lambda *_: False)
    assert main(["--kinds", "full-disk", "kill-host"]) == 0
    assert ": full-disk, kill-host\n" in capsys.readouterr().out


def tamper(mesh, method, change):
    """From then on, `change(actor, result)` has the last word in that method of rank 1."""

    def install(actor):
        honest = getattr(actor, method)
        setattr(actor, method, lambda *args: change(actor, honest(*args)))

    return lambda run: run.ask(lambda program: program.meshes[mesh][1].all("run")(install).result())


def tear_the_weights(run):
    def lose_a_write(actor, _):
        actor.tensors["c"][-1, -1] -= 1

    tamper("trainer", "step", lose_a_write)(run)


def ignore_the_readers(run):
    def install(_):
        from shoal._worker.readers import readers

        readers.hold_back = bool

    run.ask(lambda program: program.meshes["sampler"].all("run")(install).result())


def spoil_what_only_verify_reads(run):
    def install(actor):
        def serve():
            actor.tensors["c"][1, 1] = -1
            return actor._version_in(GRID)

        actor.serve = serve

    run.ask(lambda program: program.meshes["sampler"][1].all("run")(install).result())


def freeze_for_good(run):
    run.workers[0].process.suspend()
    run.patience = 0.5


def leave_a_process(run):
    """One that passes for the run's, but that no agent knows of."""
    marked = {"DRIVER_UNDER_TEST": str(run.driver.folder)}
    with subprocess.Popen([sys.executable, "-c", "input()"], env=marked, stdin=subprocess.PIPE):
        run.driver.process.kill()
        run.driver.process.wait()
        run.patience = 0.5
        run.check_end(-signal.SIGKILL, "")


def blame_another_signal(run):
    worker = run.workers[0]
    run.excuse(faults._death(worker, worker.process.pid, signal.SIGSEGV), *faults.AFTER_A_RESTART)
    worker.process.kill()
    run.go_round_again()


def lose_a_row(_, batch):
    return {name: column[1:] for name, column in batch.items()}


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (tamper("sampler", "advance", lose_a_row), "lost or misplaced rows|whole number"),
        (tamper("sampler", "advance", lambda _, rows: rows | {"tokens": rows["tokens"] + 1}), "wrong rows"),
        (tamper("sampler", "serve", lambda *_: 0), "stale weights"),
        (tear_the_weights, "torn weights"),
        (ignore_the_readers, "torn weights|weights changed"),
        (spoil_what_only_verify_reads, "targets do not hold what was pushed"),
        (freeze_for_good, "hang"),
        (leave_a_process, "leftover processes"),
        (blame_another_signal, "(?s)wrong cause.*SIGKILL"),
        (lambda run: run.check_verdict(".* stopped"), "wrong cause: the verdict"),
    ],
)
def test_each_check_can_fail(tmp_path, sabotage, complaint):
    def go_on(run):
        sabotage(run)
        for _ in range(20):  # a rank may get no rows in a round
            run.check_recovery()

    with contextlib.closing(Run(Stage(tmp_path), seed=0, place="local", patience=60)) as run:
        run.check_recovery()
        with pytest.raises(Violation, match=complaint):
            go_on(run)
