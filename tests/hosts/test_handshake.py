"""Who gets through a door."""

import contextlib
import os
import queue
import socket
import stat
import threading

import pytest

from shoal._net import handshake
from shoal._net.handshake import Door, Unreachable, connect, dial

SECRET = b"s" * 32


@pytest.fixture
def admitted():
    return queue.SimpleQueue()


@pytest.fixture
def door(admitted):
    def admit(purpose, peer):
        peer.close()
        admitted.put(purpose)

    door = Door(["127.0.0.1"], SECRET, admit)
    yield "127.0.0.1", door.ports["127.0.0.1"]
    dial("127.0.0.1", door.ports["127.0.0.1"], SECRET, "last").close()
    assert admitted.get() == "last"
    door.close()


def all_it_says(peer):
    said = b""
    with peer, contextlib.suppress(ConnectionError):
        peer.settimeout(None)
        while more := peer.recv(1000):
            said += more
    return said


def test_the_wrong_secret(door):
    with pytest.raises(Unreachable, match="refused this host"):
        dial(*door, b"x" * 32, "calls")


def test_another_version(door):
    peer = connect(*door)
    peer.sendall(handshake._GREETING.pack(b"SHOALNET", b"9.9/1", bytes(32), b"calls"))
    assert handshake._VERSION in all_it_says(peer)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\x80\x05", b"SHOALNET" + b"\xff" * 5000])
def test_junk(door, junk):
    peer = connect(*door)
    peer.sendall(junk)
    assert len(all_it_says(peer)) <= handshake._GREETING.size


def test_silent_peers_keep_nobody_out_and_are_dropped(door, admitted, monkeypatch):
    monkeypatch.setattr(handshake, "SECONDS", 1.0)
    monkeypatch.setattr(handshake, "_MOST_STRANGERS", 20)
    silent = [connect(*door) for _ in range(50)]
    dial(*door, SECRET, "honest").close()
    assert admitted.get() == "honest"
    assert set(map(all_it_says, silent)) == {b""}


def test_a_recorded_handshake_cannot_be_played_again(door, admitted):
    greeting, peer = handshake._greeting("calls"), connect(*door)
    peer.sendall(greeting)
    proof = handshake._proof(SECRET, b"caller", greeting + peer.recv(1000))
    peer.sendall(proof)
    all_it_says(peer)
    assert admitted.get() == "calls"
    again = connect(*door)
    again.sendall(greeting + proof)
    assert len(all_it_says(again)) == handshake._GREETING.size


@pytest.mark.parametrize(
    ("version", "message"),
    [(handshake._VERSION, "does not hold this run's secret"), (b"9.9/1", "has Shoal 9.9/1")],
)
def test_a_caller_checks_the_door_too(version, message):
    def pretend():
        with listener.accept()[0] as peer:
            peer.sendall(handshake._GREETING.pack(b"SHOALNET", version, bytes(32), b"") + bytes(32))
            all_it_says(peer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend).start()
        with pytest.raises(Unreachable, match=message):
            dial(*listener.getsockname(), SECRET, "calls")


def test_strangers_disturb_no_run_and_the_secret_stays_in_its_file(bed, across, runs):
    body = """
        import socket
        from shoal._net.handshake import Unreachable, dial

        mesh, fleet = spawn(2, hosts=2), cluster._keeper.engine.fleet
        silent = []
        for host in fleet.own_host, *cluster._keeper.engine.hosts:
            silent += [socket.create_connection(host.door) for _ in range(20)]
            silent[-1].sendall(os.urandom(1000))
            try:
                dial(*host.door, bytes(32), "calls 1")
            except Unreachable:
                continue
            sys.exit("it was let in")
        print(mesh[1].one("run")(len, shoal.after(mesh[0].one("run")(bytes, 10**6))).result())
        print(fleet._secret.hex(), flush=True)
        input()
    """
    driver = across(bed, body, nodes=bed.nodes[:2])
    driver.expect("1000000")
    secret = driver.read_line()
    assert not any(secret in str([one.cmdline(), one.environ()]) for one in driver.processes())
    [folder] = runs.iterdir()
    [holder] = [file for file in folder.iterdir() if file.is_file() and secret.encode() in file.read_bytes()]
    assert stat.S_IMODE(os.stat(holder).st_mode) == 0o600
    driver.send()
    driver.finish()
    assert (driver.stderr, holder.exists()) == ("", False)
