"""The kinds of fault. Each injects one, says which errors it explains, and mends what a user would."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
from hosts.testbed import NETWORK

import shoal

from .program import LOST_AFTER
from .run import SHARED_MEMORY_MIB, STOPPED, TORN, Violation, is_alive
from .stage import MIB, NODES

SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("KILL", "SEGV", "ABRT", "BUS", "TERM", "ALRM", "HUP")]
AFTER_A_RESTART = TORN, "NotStepped: "
WITH_A_SNAPSHOT = (
    r"Error: trainer\[\d\] could not take its snapshot: .*NotStepped",
    "Error: a restarted target was brought up to date while this push was on its way",
)


class Kind(NamedTuple):
    inject: Callable
    weight: int  # how often it is drawn, beside others that fit
    places: tuple[str, ...]
    needs: str | None  # of the Stage
    is_last: bool  # in its run


KINDS = {}
OWN_ROUTES_ONLY = ("long-cut-from-neighbour",)  # gloo and NIXL need a way between all their hosts
PLACES = {"anywhere": tuple(NODES), "local": ("local",), "hosts": ("hosts", "chain"), "chain": ("chain",)}


def kind(weight, where="anywhere", needs=None, is_last=False):
    def register(inject):
        need = "bed" if where in ("hosts", "chain") else needs
        KINDS[inject.__name__.replace("_", "-")] = Kind(inject, weight, PLACES[where], need, is_last)
        return inject

    return register


def _death(worker, pid, number, how=None):
    how = how or f"was killed by {number.name}"
    return (
        rf"WorkerDied\[{worker.rank}, {number.value}\]: {worker.pattern} on {worker.host} \(pid {pid}\) {how}"
    )


def _aftermath(run):
    return AFTER_A_RESTART + (WITH_A_SNAPSHOT if "snapshot" in run.options else ())


def _suffer(run, chance, cause, inject):
    """Something that kills workers, which are replaced at once or after more traffic."""
    run.excuse(cause, *_aftermath(run))
    inject()
    run.expect(cause)
    if chance.random() < 0.5:
        run.go_round_again()


def _replace_the_dead(run):
    run.ask(lambda program: [mesh.restart(only_dead=True) for mesh in program.meshes.values()])


def _busy_node(run, chance):
    return run.stage.node(chance.choice(run.workers).host)


def peers_of(run, node):
    return [other for other in (run.stage.bed.login, *run.stage.nodes_of(run.place)) if other is not node]


@contextlib.contextmanager
def _frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def _freeze(chance, processes):
    with _frozen(processes):
        time.sleep(chance.uniform(0, 0.3))


@kind(24)
def kill_worker(run, chance):
    worker, number = chance.choice(run.workers), chance.choice(SIGNALS)
    _suffer(
        run, chance, _death(worker, worker.process.pid, number), lambda: worker.process.send_signal(number)
    )
    _replace_the_dead(run)


@kind(4)
def kill_two_workers(run, chance):
    workers = chance.sample(run.workers, 2)
    cause = "|".join(_death(worker, worker.process.pid, signal.SIGKILL) for worker in workers)
    _suffer(run, chance, cause, lambda: [worker.process.kill() for worker in workers])
    run.excuse(*map(_replaced, workers))
    for mesh, rank, *_ in workers:  # one may not be known for dead yet
        run.ask(lambda program, mesh=mesh, rank=rank: program.meshes[mesh][rank].restart())


@kind(5, "local")
def kill_starting_worker(run, chance):
    worker = chance.choice(run.workers)
    mesh, rank, old = worker.mesh, worker.rank, worker.process.pid
    _suffer(run, chance, _death(worker, old, signal.SIGKILL), worker.process.kill)

    def start(program):
        program.meshes[mesh].restart(only_dead=True)
        while (pid := program.meshes[mesh][rank].status()[0].pid) in (None, 0, old):
            time.sleep(0.001)
        return pid

    new = psutil.Process(run.ask(start))
    time.sleep(chance.uniform(0, 0.03))
    _suffer(run, chance, _death(worker, new.pid, signal.SIGKILL), new.kill)
    _replace_the_dead(run)


def _replaced(worker):
    return rf"Error: {worker.pattern} .*(restarted|stopped)"


@kind(10)
def restart(run, chance):
    name, rank, *_ = chance.choice(run.workers)
    workers = [worker for worker in run.workers if worker.mesh == name]
    ranks = chance.choice([[rank], list(range(len(workers)))])
    run.excuse(*(_replaced(workers[rank]) for rank in ranks), *_aftermath(run))
    run.ask(lambda program: program.meshes[name][ranks].restart())


@kind(4)
def freeze_worker(run, chance):
    worker = chance.choice(run.workers)
    with _frozen([worker.process]):
        run.check_verdict(f"{worker.pattern}.* stopped")


@kind(5)
def freeze_agent(run, chance):
    _freeze(chance, [chance.choice(run.workers).process.parent()])


@kind(5)
def freeze_driver(run, chance):
    _freeze(chance, [psutil.Process(run.driver.process.pid)])


@kind(6, "hosts")
def freeze_host(run, chance):
    _freeze(chance, list(map(psutil.Process, _busy_node(run, chance).processes())))


@kind(14)
def ctrl_c(run, chance):
    run.excuse("KeyboardInterrupt")
    os.killpg(run.driver.process.pid, signal.SIGINT)
    run.expect("KeyboardInterrupt")


@kind(20, "hosts")
def short_partition(run, chance):
    peers = peers_of(run, node := _busy_node(run, chance))
    run.stage.cut_briefly(node, chance.sample(peers, chance.randint(1, 3)), chance.uniform(0.02, 0.4))


@kind(6, needs="disk")
def full_disk(run, chance):
    """It may cost logs and records, but no call, and workers can still be replaced."""
    with run.stage.disk.full():
        run.go_round()
        if not run.until(lambda: "No space left on device" in run.driver.raw_stderr):
            raise Violation("wrong cause: nothing has said that the disk is full")
        chance.choice([kill_worker, restart])(run, chance)
        run.check_recovery()
    line = f"there is room again, {chance.random()}"
    run.ask(
        lambda program: program.meshes["trainer"].all("run")(lambda _: print(line, file=sys.stderr)).result()
    )
    trainers = sum(worker.mesh == "trainer" for worker in run.workers)
    if not run.until(lambda: run.output_of("logs").count(line) == trainers):
        raise Violation("lost output: the logs have not gone on, though the disk has room")


@kind(6, "local", "cgroup")
def out_of_memory(run, chance):
    worker = chance.choice(run.workers)
    mesh, rank = worker.mesh, worker.rank

    def hoard(actor):
        Path("/proc/self/oom_score_adj").write_text("1000")
        actor.hoard = [b"x" * (4 * MIB) for _ in range(256)]

    def order():
        run.ask(lambda program: program.meshes[mesh][rank].one("run")(hoard) and None)

    with run.stage.memory_left(64 * MIB):
        _suffer(run, chance, _death(worker, worker.process.pid, signal.SIGKILL, "ran out of memory"), order)
    _replace_the_dead(run)


@kind(6)
def out_of_shared_memory(run, chance):
    """Unread results use up one worker's share."""
    mesh, rank, *_ = chance.choice(run.workers)
    cause = rf"(?s)Error: .*limit is {SHARED_MEMORY_MIB}\.0 MiB \(SHOAL_SHARED_MEMORY_MIB\)"

    def fill(program):
        program.kept, call = [], program.meshes[mesh][rank].one("run")
        for size in 4 * MIB, MIB // 16:
            with contextlib.suppress(shoal.Error):
                for _ in range(SHARED_MEMORY_MIB * MIB // size):
                    program.kept.append(call(lambda _, size: bytes(size), size))
                    call(lambda _, kept: None, shoal.after(program.kept[-1])).result()

    run.excuse(cause)
    run.ask(fill)
    run.expect(cause)
    run.ask(lambda program: program.kept.clear())
    run.go_round_again()  # a release is a message, so it takes a moment


@kind(3, is_last=True)
def kill_driver(run, chance):
    run.driver.process.kill()
    run.check_end(-signal.SIGKILL, ".*driver.* killed")


@kind(2, is_last=True)
def terminate_driver(run, chance):
    run.excuse(STOPPED)
    run.driver.process.terminate()
    run.check_end(128 + signal.SIGTERM, ".*SIGTERM")


@kind(2, is_last=True)
def fatal_ctrl_c(run, chance):
    run.ask(lambda program: setattr(program, "survives_ctrl_c", False))
    run.excuse(STOPPED)
    os.killpg(run.driver.process.pid, signal.SIGINT)
    run.check_end(-signal.SIGINT, ".*KeyboardInterrupt")


@kind(3, is_last=True)
def kill_agent(run, chance):
    (agent,) = (
        one for one in psutil.Process(run.driver.process.pid).children() if one.name() == "shoal-agent"
    )
    _suffer(run, chance, r"(WorkerDied\[.*\]|Error): .*agent", agent.kill)
    run.check_gone(lambda: [worker for worker in run.workers if is_alive(worker.process)])
    run.stop(".*agent")


def _lose(run, chance, node, why, inject, check=bool):
    """Ranks move to the spare host, and then there is none for another such fault."""
    lost = (
        rf"HostLost\[.*\]: (\w+\[\d\] on {node.name} .*{why}|a value on host {node.name} could not be read)"
    )
    _suffer(run, chance, lost, inject)
    run.check_gone(node.processes)
    check()
    names = {worker.mesh for worker in run.workers if worker.host == node.name}

    def wait_for_the_news(program):
        while not all(any(one.phase == "dead" for one in program.meshes[name].status()) for name in names):
            time.sleep(0.01)

    run.ask(wait_for_the_news)
    _replace_the_dead(run)
    run.check_recovery()
    run.stop()


@kind(8, "hosts", is_last=True)
def long_partition(run, chance):
    node = _busy_node(run, chance)
    try:
        _lose(run, chance, node, "has not answered", lambda: node.drop(*peers_of(run, node)))
    finally:
        node.mend()


def kill_at_once(node):
    for process in list(map(psutil.Process, node.processes())):
        process.suspend()
    node.kill_all()


@kind(4, "hosts", is_last=True)
def kill_host(run, chance):
    node = _busy_node(run, chance)
    _lose(run, chance, node, "has ended", lambda: kill_at_once(node))


@kind(4, "hosts", is_last=True)
def kill_hosts_agent(run, chance):
    worker = chance.choice(run.workers)
    _lose(run, chance, run.stage.node(worker.host), "agent", worker.process.parent().kill)


@kind(4, "hosts")
def firewall(run, chance):
    """It shuts the port on which one trainer's lasting connections end, until a push has failed."""
    worker = chance.choice([worker for worker in run.workers if worker.mesh == "trainer"])
    node, rank = run.stage.node(worker.host), worker.rank

    def port_of(_):
        from shoal.weights._endpoint import steps

        (ends,) = steps._channels.values()
        ((_, port),) = ends.sender._connections._site.ports
        return port

    port = run.ask(lambda program: program.meshes["trainer"][rank].one("run")(port_of).result())
    cause = rf"\w+: .*(no answer from|cannot reach) .*{re.escape(NETWORK)}"
    run.excuse(cause, TORN)
    node.drop_port(port)
    try:
        run.expect(cause)
    finally:
        node.mend()


def _forwarder_and_neighbour(run, chance):
    """Samplers of the two hosts with no trainer. Over gloo or NIXL only the first passes bytes on."""
    sources = {worker.host for worker in run.workers if worker.mesh == "trainer"}
    both = [worker for worker in run.workers if worker.host not in sources]
    return both if run.carrier else chance.sample(both, 2)


@contextlib.contextmanager
def _while_forwarding(run, worker):
    """Its host's link is slowed, so that the block begins with a push part way through it."""

    def wait_for_a_push(program):
        program.push_begins.clear()
        program.push_begins.wait()

    node = run.stage.node(worker.host)
    node.throttle("100mbit")
    try:
        run.ask(wait_for_a_push)
        enough = node.traffic()[1] + 2 * MIB
        if not run.until(lambda: node.traffic()[1] > enough):
            raise Violation(f"hang: {worker.host} passes nothing on")
        yield node
    finally:
        node.hurry()


def _check_the_others(run, worker):
    """The push has gone round it, so that none is torn or left behind."""
    ranks = [other.rank for other in run.workers if other.mesh == "sampler" and other != worker]
    versions = run.ask(lambda program: program.meshes["sampler"][ranks].all("serve")().result())
    if len(set(versions)) > 1:
        raise Violation(f"stale weights: the other samplers hold versions {versions}")


@kind(30, "chain")
def kill_forwarder(run, chance):
    worker, _ = _forwarder_and_neighbour(run, chance)

    def kill():
        with _while_forwarding(run, worker):
            worker.process.kill()

    _suffer(run, chance, _death(worker, worker.process.pid, signal.SIGKILL), kill)
    _check_the_others(run, worker)
    _replace_the_dead(run)


@kind(12, "chain")
def freeze_forwarder(run, chance):
    """Its whole host for a moment, or the worker alone for longer than a host may be silent."""
    worker, _ = _forwarder_and_neighbour(run, chance)
    with _while_forwarding(run, worker) as node:
        if chance.random() < 0.7:
            _freeze(chance, list(map(psutil.Process, node.processes())))
        else:
            with _frozen([worker.process]):
                time.sleep(LOST_AFTER + 1)


@kind(12, "chain")
def short_cut_from_neighbour(run, chance):
    worker, neighbour = _forwarder_and_neighbour(run, chance)
    with _while_forwarding(run, worker) as node:
        run.stage.cut_briefly(node, [run.stage.node(neighbour.host)], chance.uniform(0.02, 0.4))


@kind(12, "chain", is_last=True)
def long_cut_from_neighbour(run, chance):
    """No call fails, since the trainers feed the host behind the cut themselves."""
    worker, neighbour = _forwarder_and_neighbour(run, chance)
    try:
        with _while_forwarding(run, worker) as node:
            node.drop(run.stage.node(neighbour.host))
        run.go_round()
    finally:
        run.stage.node(worker.host).mend()
    run.check_recovery()


def _lose_a_forwarder(run, chance, why, strike):
    worker, _ = _forwarder_and_neighbour(run, chance)
    node = run.stage.node(worker.host)

    def inject():
        with _while_forwarding(run, worker):
            strike(node)

    try:
        _lose(run, chance, node, why, inject, lambda: _check_the_others(run, worker))
    finally:
        node.mend()


@kind(12, "chain", is_last=True)
def kill_forwarders_host(run, chance):
    _lose_a_forwarder(run, chance, "has ended", kill_at_once)


@kind(12, "chain", is_last=True)
def cut_off_forwarders_host(run, chance):
    _lose_a_forwarder(run, chance, "has not answered", lambda node: node.drop(*peers_of(run, node)))
