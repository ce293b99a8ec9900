"""Who gets through a listener."""

import contextlib
import os
import queue
import socket
import stat
import sys
import threading

import pytest
from prelude import spawn

import shoal
from shoal import Unreachable
from shoal._net import handshake
from shoal._net.handshake import Listener, connect, dial

SECRET = b"s" * 32


@pytest.fixture
def admitted():
    return queue.SimpleQueue()


@pytest.fixture
def listener(admitted):
    def admit(purpose, peer):
        peer.close()
        admitted.put(purpose)

    server = Listener(["127.0.0.1"], SECRET, admit)
    yield "127.0.0.1", server.ports["127.0.0.1"]
    dial("127.0.0.1", server.ports["127.0.0.1"], SECRET, "last").close()
    assert admitted.get() == "last"
    server.close()


def all_it_says(peer):
    said = b""
    with peer, contextlib.suppress(ConnectionError):
        peer.settimeout(None)
        while more := peer.recv(1000):
            said += more
    return said


def test_the_wrong_secret(listener):
    with pytest.raises(Unreachable, match="refused this host"):
        dial(*listener, b"x" * 32, "calls")


def test_another_version(listener):
    peer = connect(*listener)
    peer.sendall(handshake._GREETING.pack(b"SHOALNET", b"9.9/1", bytes(32), b"calls"))
    assert handshake._VERSION in all_it_says(peer)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\x80\x05", b"SHOALNET" + b"\xff" * 5000])
def test_junk(listener, junk):
    peer = connect(*listener)
    peer.sendall(junk)
    assert len(all_it_says(peer)) <= handshake._GREETING.size


def test_silent_peers_keep_nobody_out_and_are_dropped(listener, admitted, monkeypatch):
    monkeypatch.setattr(handshake, "PROOF_SECONDS", 1.0)
    monkeypatch.setattr(handshake, "_MOST_PENDING", 20)
    silent = [connect(*listener) for _ in range(50)]
    dial(*listener, SECRET, "honest").close()
    assert admitted.get() == "honest"
    assert set(map(all_it_says, silent)) == {b""}


def test_a_recorded_handshake_cannot_be_played_again(listener, admitted):
    greeting, peer = handshake._greeting("calls"), connect(*listener)
    peer.sendall(greeting)
    proof = handshake._proof(SECRET, handshake._PLAIN_CALLER, greeting + peer.recv(1000))
    peer.sendall(proof)
    all_it_says(peer)
    assert admitted.get() == "calls"
    again = connect(*listener)
    again.sendall(greeting + proof)
    assert len(all_it_says(again)) == handshake._GREETING.size


@pytest.mark.parametrize(
    ("version", "message"),
    [(handshake._VERSION, "does not hold this run's secret"), (b"9.9/1", "has Shoal 9.9/1")],
)
def test_a_caller_checks_the_listener_too(version, message):
    def pretend():
        with listener.accept()[0] as peer:
            peer.sendall(handshake._GREETING.pack(b"SHOALNET", version, bytes(32), b"") + bytes(32))
            all_it_says(peer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend).start()
        with pytest.raises(Unreachable, match=message):
            dial(*listener.getsockname(), SECRET, "calls")


def test_strangers_disturb_no_run_and_the_secret_stays_in_its_file(bed, across, runs):
    def program(cluster):
        mesh, registry = spawn(2, hosts=2), cluster._controller.engine.registry
        silent = []
        for host in registry.own_host, *cluster._controller.engine.hosts:
            silent += [socket.create_connection(host.listen_address) for _ in range(20)]
            silent[-1].sendall(os.urandom(1000))
            try:
                dial(*host.listen_address, bytes(32), "calls 1")
            except Unreachable:
                continue
            sys.exit("it was let in")
        print(mesh[1].one("run")(len, shoal.after(mesh[0].one("run")(bytes, 10**6))).result())
        print(registry._secret.hex(), flush=True)
        input()

    driver = across(bed, program, nodes=bed.nodes[:2])
    driver.expect("1000000")
    secret = driver.read_line()
    assert not any(secret in str([one.cmdline(), one.environ()]) for one in driver.processes())
    [folder] = runs.iterdir()
    [holder] = [file for file in folder.iterdir() if file.is_file() and secret.encode() in file.read_bytes()]
    assert stat.S_IMODE(os.stat(holder).st_mode) == 0o600
    driver.send()
    driver.finish()
    assert (driver.stderr, holder.exists()) == ("", False)
