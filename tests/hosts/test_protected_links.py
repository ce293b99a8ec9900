"""What the network between test hosts sees of a run, and what a fault on it does."""

import contextlib
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faulty_link
import numpy as np
import plain_engine
import psutil
import pytest
from faulty_link import changed, replayed
from prelude import error_of, forever, spawn, start, touch, wait_for
from scripting import script_of

import shoal
from shoal import weights
from shoal._net.connection import load_libssl

KINDS = [
    "argument",
    "result",
    "large argument",
    "large result",
    "line",
    "figure",
    "episode",
    "error",
    "weight",
]

_ETH_P_ALL, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 3, 33, 263, 6


def mark(kind):
    """Made at run time, so that no pickled code holds it."""
    return f"<{kind[::-1]}>"


@contextlib.contextmanager
def capture(machines):
    """Gives a list, which at the end has every packet that these test hosts sent or got."""

    def tap(machine):
        machine.enter()  # this thread alone
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        raw.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 28)
        raw.bind(("eth0", _ETH_P_ALL))
        raw.setblocking(False)
        return raw

    packets = []
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            taps = [stack.enter_context(raw) for raw in thread.map(tap, machines)]
        yield packets
        for raw in taps:
            _, dropped = struct.unpack("II", raw.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
            assert dropped == 0
            with contextlib.suppress(BlockingIOError):
                while True:
                    packets.append(raw.recv(1 << 17))


@pytest.mark.parametrize(
    ("encrypt", "has_tls", "seen"),
    [(None, True, []), (False, True, ["weight"]), (False, False, KINDS)],
    ids=["by default", "weights opted out", "control with no TLS"],
)
def test_what_a_capture_shows(bed, across, monkeypatch, encrypt, has_tls, seen):
    def program():
        def array(kind):
            return np.frombuffer(mark(kind).encode() * 20_000, "uint8").copy()

        class Worker:
            def __init__(self, kind):
                self.tensors = {"w": array(kind)}

            def weights(self):
                return self.tensors

            def work(self, argument, large):
                print(mark("line"), flush=True)
                shoal.log(1, **{mark("figure"): 1.0})
                shoal.log_episode(1, [{"role": "assistant", "content": mark("episode")}])
                return mark("result")

            def make(self):
                return array("large result")

            def fail(self):
                raise ValueError(mark("error"))

        places = spawn(2, hosts=2)
        source = spawn(1, Worker, ["weight"], beside=places[0], name="source")
        target = spawn(1, Worker, ["poison"], beside=places[1], name="target")
        made = source.one("make")()
        assert target.one("work")(mark("argument"), array("large argument")).result() == mark("result")
        target.one("work")(None, shoal.after(made)).result()
        assert mark("error") in str(error_of(source.one("fail")()))
        weights.connect(source, "weights", target, "weights", encrypt=encrypt).push().result()

    if not has_tls:
        monkeypatch.setenv("PYTHONPATH", plain_engine.WITHOUT_TLS, prepend=":")
    with capture(bed.nodes[:2]) as packets:
        driver = across(bed, program, nodes=bed.nodes[:2])
        driver.expect(mark("line"))
        driver.finish()
    assert sum(map(len, packets)) > 600_000
    assert [kind for kind in KINDS if any(mark(kind).encode() in packet for packet in packets)] == seen


@pytest.fixture
def with_forwarder(bed, on_hosts):
    """Runs a program whose `forwarder` is in the connection of that kind between the driver and one host."""

    def with_forwarder(kind, program):
        def begin():
            with faulty_link.forwarding(kind) as forwarders:
                start(plain_engine.start)
            [forwarder] = forwarders  # noqa: RUF059

        return on_hosts(bed, "main.py", nodes=bed.nodes[:1], files={"main.py": script_of(begin, program)})

    return with_forwarder


@pytest.mark.parametrize(("fault", "most_runs"), [(changed, 0), (replayed, 1)])
def test_a_spoilt_call_ends_the_link_and_runs_nothing(bed, with_forwarder, tmp_path, fault, most_runs):
    def program(forwarder):
        def note(padding):
            with open(tmp_path / "runs", "a") as file:
                file.write("x")

        run = spawn().one("run")
        run(note, "").result()
        forwarder.spoil(fault, "caller", least_bytes=2000)
        first = run(note, os.urandom(2000))
        error = error_of(first) or error_of(run(len, ""))
        assert isinstance(error, shoal.HostLost)
        print(error)

    driver = with_forwarder("calls", program)
    assert "a message on the link was changed or replayed" in driver.finish()
    assert 1 <= len((tmp_path / "runs").read_text()) <= 1 + most_runs
    assert f"shoal: a link with {bed.login.address} was ended" in driver.stderr


def test_a_spoilt_large_value_fails_its_call_and_later_values_arrive(with_forwarder, tmp_path):
    def program(forwarder):
        run, value = spawn().one("run"), np.arange(1 << 18)
        run(wait_for, tmp_path / "ended")  # so only the fetch ahead of the worker meets the damage
        forwarder.spoil(changed, "caller", least_bytes=16_000)
        spoilt = run(np.array_equal, value, range(1 << 18))
        forwarder.ended.wait()
        touch(tmp_path / "ended")
        error = error_of(spoilt)
        assert isinstance(error, shoal.HostLost)
        print(error)
        assert run(np.array_equal, value, range(1 << 18)).result()

    driver = with_forwarder("bulk", program)
    assert "could not be read: a message on the link was changed or replayed" in driver.finish()
    assert "was ended: a message on the link was changed or replayed" in driver.stderr


@pytest.fixture
def at_each_start(tmp_path, monkeypatch):
    """Has each new Python process, on any test host, run that code first."""

    def at_each_start(code):
        (folder := tmp_path / "site").mkdir()
        (folder / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", f"{folder}:{os.path.dirname(__file__)}", prepend=":")

    return at_each_start


@pytest.mark.parametrize("depth", [1, 2])
def test_a_spoilt_agents_link_loses_a_child_that_saw_only_a_close(bed, on_hosts, at_each_start, depth):
    def program():
        def shout():
            for _ in range(100):
                print(os.urandom(100).hex())
            forever()

        start(plain_engine.start, fanout=1)
        error = error_of(spawn(depth, hosts=depth).all("run")(shout))
        assert isinstance(error, shoal.HostLost)
        print(error)

    at_each_start(f"import faulty_link; faulty_link.spoil_agents_links(in_the_driver={depth == 1})")
    driver = on_hosts(bed, "main.py", nodes=bed.nodes[:depth], files={"main.py": script_of(program)})
    assert "was lost with its host: its agent's link failed: a message on the link" in driver.finish()


def test_an_agent_loads_a_private_openssl(bed, across, at_each_start, tmp_path, monkeypatch):
    def program():
        spawn().one("run")(print, "through the agents").result()

    # Under this name no search finds it. Python has it loaded, as by the RUNPATH of its `_ssl`.
    load_libssl()
    for path in {Path(one.path) for one in psutil.Process().memory_maps()}:
        if (name := path.name.partition(".so")[0]) in ("libssl", "libcrypto"):
            (tmp_path / name).write_bytes(path.read_bytes().replace(b"libcrypto.so", b"libhidden.so"))
    at_each_start(f"import ctypes; ctypes.CDLL({str(tmp_path / 'libcrypto')!r})")
    monkeypatch.setenv("SHOAL_LIBSSL", str(tmp_path / "libssl"))
    assert "through the agents" in across(bed, program, nodes=bed.nodes[:1]).finish()
