"""The kinds of fault. Each is a context that strikes on entry and waits on exit, so that several overlap."""

import contextlib
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

import shoal

from ..faults import SIGNALS, kill_at_once, peers_of
from ..program import describe
from ..run import Violation, is_alive
from .run import OF_A_LOST_MEMBER
from .traffic import RANKS, SERVERS, ending, filling, method_for, new_name

IDLE_ITEMS = [filling("idle", size) for size in (10, 3000, 100_000, 2_000_000)]


class Kind(NamedTuple):
    strike: Callable
    weight: int  # how often it is drawn
    loses_a_host: bool  # and so is among its run's last


KINDS = {}


def kind(weight, loses_a_host=False):
    def register(strike):
        KINDS[strike.__name__.replace("_", "-")] = Kind(
            contextlib.contextmanager(strike), weight, loses_a_host
        )
        return strike

    return register


def _victim(run, chance, pools=tuple(RANKS)):
    """One that was ready before these faults, since three deaths in a row at the start fail a pool."""
    return chance.choice([worker for worker in run.workers if worker.pool in pools])


def _quietly(act, *arguments):
    """Another fault may have been first."""
    with contextlib.suppress(psutil.NoSuchProcess):
        act(*arguments)


def _kill(run, chance, worker):
    run.excuse(OF_A_LOST_MEMBER)
    _quietly(worker.process.send_signal, chance.choice(SIGNALS))
    yield
    run.check_gone(lambda: list(filter(is_alive, [worker.process])))


@kind(16)
def kill_member(run, chance):
    yield from _kill(run, chance, _victim(run, chance, SERVERS))


@kind(16)
def kill_client(run, chance):
    """A caller, a producer or a taker, at any point."""
    yield from _kill(run, chance, _victim(run, chance, ["clients"]))


def _replace_the_trainer(run):
    run.excuse(OF_A_LOST_MEMBER)
    run.ask(lambda program: program.meshes["trainer"].restart())


@kind(5)
def kill_trainer(run, chance):
    with contextlib.contextmanager(_kill)(run, chance, _victim(run, chance, ["trainer"])):
        time.sleep(chance.uniform(0, 0.02))
        _replace_the_trainer(run)
        yield


@kind(6)
def kill_starting_member(run, chance):
    worker, deadline = _victim(run, chance), time.monotonic() + 2  # one that was leaving is not replaced
    before = run.living()
    with contextlib.contextmanager(_kill)(run, chance, worker):
        while time.monotonic() < deadline:
            if new := [one for one in run.living() if one.pool == worker.pool and one not in before]:
                yield from _kill(run, chance, new[0])
                return
            time.sleep(0.002)
        yield


def _freeze(chance, process):
    """Often for long enough that a call is taken back from it."""
    _quietly(process.suspend)
    (thaw := threading.Timer(chance.uniform(0, 0.5), _quietly, [process.resume])).start()
    yield
    thaw.join()


@kind(10)
def freeze_member(run, chance):
    yield from _freeze(chance, _victim(run, chance, [*RANKS, "trainer"]).process)


@kind(3)
def freeze_agent(run, chance):
    yield from _freeze(chance, _victim(run, chance).agent)


@kind(2)
def freeze_driver(run, chance):
    yield from _freeze(chance, psutil.Process(run.driver.process.pid))


def _call(run, pool, expected, method, *arguments, deadline=None, cancel_after=None):
    """One that must end as `expected`, unless another fault ends its member first."""
    name = new_name()

    def start(program):
        program.started[name] = future = program.pools[pool].call(method, deadline=deadline)(name, *arguments)
        if cancel_after is not None:
            time.sleep(cancel_after)
            future.cancel(running=True)

    def finish(program):
        try:
            with ending(program, pool, name):
                program.started.pop(name).result()
        except shoal.Error as error:
            return describe(error)
        return "no error"

    run.excuse(OF_A_LOST_MEMBER)
    run.ask(start)
    yield
    if not re.match(f"{expected}|{OF_A_LOST_MEMBER}", outcome := run.ask(finish)):
        raise Violation(f"wrong cause: {method}() in pool {pool} ended with {outcome}")


@kind(10)
def crash_in_a_call(run, chance):
    pool = chance.choice(list(RANKS))
    yield from _call(run, pool, "WorkerDied", "crash", chance.randrange(RANKS[pool]))


def _hang(run, chance, expected, **how):
    pool = chance.choice(SERVERS)
    return _call(run, pool, expected, method_for(pool, "echo", chance), None, 3600, **how)


@kind(10)
def hang_past_a_deadline(run, chance):
    yield from _hang(run, chance, "DeadlineExceeded", deadline=chance.uniform(0.001, 0.1))


@kind(10)
def cancel_a_hang(run, chance):
    yield from _hang(run, chance, "Cancelled", cancel_after=chance.uniform(0, 0.02))


@kind(6)
def race_a_deadline(run, chance):
    """The call ends by itself at about that moment."""
    pool, seconds = chance.choice(SERVERS), chance.uniform(0.001, 0.03)
    echo = method_for(pool, "echo", chance), None, seconds * chance.uniform(0.8, 1.1)
    yield from _call(run, pool, "no error|DeadlineExceeded", *echo, deadline=seconds)


@kind(6)
def race_a_cancel(run, chance):
    """The call begins or ends at about that moment, or ends just as its member is to be replaced."""
    pool, seconds = chance.choice(SERVERS), chance.choice([0, 0.003, chance.uniform(0.1, 0.25)])
    echo = method_for(pool, "echo", chance), None, seconds
    yield from _call(run, pool, "no error|Cancelled", *echo, cancel_after=chance.uniform(0, 0.004))


@kind(5)
def cancel_what_a_call_awaits(run, chance):
    """Neither its take nor its hung call is left behind, or items and a member would be."""
    how = {"cancel_after": chance.uniform(0, 0.05)} if chance.random() < 0.5 else {"deadline": 0.02}
    yield from _call(run, "clients", "Cancelled|DeadlineExceeded", "await_for_ever", **how)


@kind(1)
def ignore_a_deadline(run, chance):
    yield from _call(run, chance.choice(["async", "wide"]), "WorkerOverran", "ignore_cancels", deadline=0.01)


@kind(12)
def resize(run, chance):
    """From the driver and a client at once."""
    pool, one, other = chance.choice(SERVERS), chance.randint(1, 3), chance.randint(1, 3)
    name = new_name()
    run.ask(lambda program: program.started.update({name: program.pools[pool].resize(one)}))
    yield from _call(run, "clients", "no error", "run", lambda end: end.pools[pool].resize(other).result())
    run.ask(lambda program: program.started.pop(name).result())


@kind(4)
def resize_clients(run, chance):
    size, name = chance.randint(1, 3), new_name()
    run.ask(lambda program: program.started.update({name: program.pools["clients"].resize(size)}))
    yield
    run.ask(lambda program: program.started.pop(name).result())


@kind(6)
def restart_mesh(run, chance):
    name = chance.choice(list(RANKS))
    ranks = chance.choice([slice(None), slice(0, 1)])
    run.excuse(OF_A_LOST_MEMBER)
    run.ask(lambda program: program.meshes[name][ranks].restart())
    yield


def _lose_a_host(run, chance, strike, is_orderly=False):
    """Items wait on it, which must all be handed on if it leaves in order, and else be counted."""
    worker = _victim(run, chance, ["clients"])
    node, pid = run.stage.node(worker.host), worker.process.pid

    def fill(program):
        queue, items = program.idle_queue, IDLE_ITEMS

        def put(client):
            return [queue.put(item).result() for item in items] if client.pid() == pid else []

        return sum(map(len, program.pools["clients"].all("call")(put).result()))

    def empty(program):
        program.idle_queue.close()
        return program.idle_queue.take(len(IDLE_ITEMS)).result() == IDLE_ITEMS, program.idle_queue.lost

    assert run.ask(fill) == len(IDLE_ITEMS)
    run.excuse(OF_A_LOST_MEMBER)
    try:
        strike(node, worker)
        yield
        run.check_gone(node.processes)
    finally:
        node.mend()
    if _victim(run, chance, ["trainer"]).host == node.name:
        _replace_the_trainer(run)
    run.wait_until_whole()
    if (found := run.ask(empty)) != ([True, 0] if is_orderly else [False, len(IDLE_ITEMS)]):
        raise Violation(f"lost unsaid: whether a host's items are whole, and the count of the lost: {found}")


@kind(1, loses_a_host=True)
def kill_host(run, chance):
    yield from _lose_a_host(run, chance, lambda node, _: kill_at_once(node))


@kind(1, loses_a_host=True)
def cut_off_host(run, chance):
    yield from _lose_a_host(run, chance, lambda node, _: node.drop(*peers_of(run, node)))


@kind(2, loses_a_host=True)
def host_leaves(run, chance):
    yield from _lose_a_host(run, chance, lambda _, worker: worker.agent.terminate(), is_orderly=True)
