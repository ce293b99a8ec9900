"""The hub of `shoal watch`, with this process as its clients. It needs no Ray."""

import contextlib
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shoal._apps.watch import hub_address, hub_launcher
from shoal._net import messages
from shoal._observe.records import run_folder
from shoal._observe.records.packets import packet_of
from shoal._observe.records.runs import Run
from shoal._util import timeouts


@pytest.fixture
def job():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        yield job


@pytest.fixture
def run(runs, job):
    run = Run.at(hub_launcher.start_hub(has_console=False, name=None, command=["cat"], pid=job.pid))
    yield run
    job.stdin.close()
    while run.is_running:
        time.sleep(0.01)


def record(actor, serial=0, **more):
    identity = {"actor": actor, "actor_id": actor, "rank": None, "world": None, "host": "here"}
    return identity | {"pid": os.getpid(), "thread_count": 1, "calls": {}, "serial": serial} | more


def parent(run, first):
    peer = hub_address.read(run.folder).dial("worker")
    messages.send(peer, first)
    return peer


def test_a_spoilt_link_is_not_taken_for_a_killed_worker(run):
    with parent(run, record("a")) as peer:
        os.write(peer.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))  # a record that is not the session's
        while not (said := [worker.detail for worker in run.status().latest if worker.detail]):
            time.sleep(0.01)
    assert "can no longer be watched: a message on the link was changed or replayed" in said[0]


def wait_until_saved(run, *meshes):
    while [worker.mesh for worker in run.saved_state().latest] != list(meshes):
        time.sleep(0.01)


def test_clients_that_stall_hold_up_no_other(run):
    parent(run, record("Dead", phase="dead", detail="x" * 2**22)).close()  # more than a socket holds
    wait_until_saved(run, "Dead")
    began = time.monotonic()
    with contextlib.ExitStack() as stalled:
        for words in b"", packet_of(b"status")[:-1], packet_of(b"status"):  # the last never reads its answer
            stalled.enter_context(run_folder.connect(run.folder, run_folder.AGENT_SOCKET)).sendall(words)
        stalled.enter_context(hub_address.read(run.folder).dial("driver")).sendall(b"\1")
        assert [worker.phase for worker in run.status().latest] == ["dead"]

        stalled.enter_context(hub_address.read(run.folder).dial("worker")).sendall(b"\1")
        parent(run, record("Later", phase="stopped", detail="")).close()
        wait_until_saved(run, "Dead", "Later")
    assert time.monotonic() - began < timeouts.WATCH_PARENTS - 1


def test_looks_that_overlap_each_get_their_own_answer(run):
    with parent(run, record("Slow")) as peer, ThreadPoolExecutor() as threads:
        wait_until_saved(run, "Slow")
        examination = threads.submit(run.examine)
        first, examine, _ = messages.receive(peer)
        status = threads.submit(run.status)
        second, examine_again, _ = messages.receive(peer)
        assert (examine, examine_again) == (True, False)
        messages.send(peer, record("Slow", first, cores=0.5))
        messages.send(peer, record("Slow", second))
        assert [one.result().latest[0].cores for one in (examination, status)] == [0.5, None]


def test_news_that_comes_while_another_parent_is_awaited_is_kept(run):
    with parent(run, record("Old")) as quick, ThreadPoolExecutor() as threads:
        wait_until_saved(run, "Old")
        with parent(run, record("Slow")) as slow:
            wait_until_saved(run, "Old", "Slow")
            looks = []
            for actor in "Old", "New":
                status = threads.submit(run.status)
                serial, _, _ = messages.receive(quick)
                messages.send(quick, record(actor, serial))
                looks.append((status, serial))
            for status, serial in reversed(looks):
                messages.send(slow, record("Slow", serial))
                assert [worker.mesh for worker in status.result().latest] == ["New", "Slow"]


def test_a_parent_that_ends_in_place_of_an_answer_is_not_waited_for(run):
    with ThreadPoolExecutor() as threads:
        with parent(run, record("Gone")) as peer:
            wait_until_saved(run, "Gone")
            status = threads.submit(run.status)
            messages.receive(peer)
        [worker] = status.result(timeouts.WATCH_PARENTS - 1).latest
    assert (worker.phase, worker.is_silent) == ("stopped", False)


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="without pidfds it polls")
def test_an_idle_hub_sleeps_and_still_ends_with_its_job(run, job):
    with run_folder.connect(run.folder, run_folder.AGENT_SOCKET) as peer:
        hub = psutil.Process(
            int.from_bytes(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), "little")
        )
    run.status()
    before = hub.num_ctx_switches().voluntary
    time.sleep(1)
    assert hub.num_ctx_switches().voluntary - before <= 3
    job.stdin.close()
    job.wait()
    assert run.status().ending == "ended"
