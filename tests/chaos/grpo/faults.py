"""What is done to the run. Each fault returns once the run has noticed it, or cannot fail to."""

import contextlib
import os
import signal

POOLS = "sampler", "tool", "reward", "episode"


def kill_member(run, role, chance, spared=()):
    """Gives whether there was one to kill."""
    if victims := [one for one in run.workers(role) if one["pid"] not in spared]:
        _kill(chance.choice(victims))
    return bool(victims)


def kill_trainer(run, chance):
    with _rollback(run):
        _kill(chance.choice(run.workers("trainer")))


def kill_host(run, stage, host):
    """It must have a trainer."""
    with _rollback(run):
        stage.node(host).kill_all()


def resize_samplers(run, size):
    run.shoal("resize", "sampler", str(size))
    assert len(run.workers("sampler")) == size


@contextlib.contextmanager
def _rollback(run):
    before = run.figures()["rollbacks"]
    yield
    run.until("rollback", lambda: run.figures().get("rollbacks", 0) > before)


def _kill(worker):
    with contextlib.suppress(ProcessLookupError):  # an earlier fault may have taken it
        os.kill(worker["pid"], signal.SIGKILL)
