"""Python's end of a protected link, and where OpenSSL comes from."""

import contextlib
import os
import queue
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from faulty_link import changed, forwarding, replayed
from prelude import spawn
from scripting import script_of

from shoal import weights
from shoal._net import messages
from shoal._net.connection import Connection
from shoal._net.handshake import Listener, dial


def connect():
    admitted = queue.SimpleQueue()
    listener = Listener(["127.0.0.1"], b"secret", lambda _, peer: admitted.put(peer))
    with contextlib.closing(listener):
        return dial("127.0.0.1", listener.ports["127.0.0.1"], b"secret", "test"), admitted.get()


@pytest.fixture
def ends():
    caller, peer = connect()
    with caller, peer:
        yield caller, peer


def test_each_direction_has_a_thread_and_ends_by_itself(ends):
    def say(end, data):
        end.sendall(data)
        end.shutdown(socket.SHUT_WR)

    def hear(end):
        return b"".join(iter(lambda: end.recv(50_000), b""))

    said = [os.urandom(8 << 20), b"short"]
    with ThreadPoolExecutor(4) as threads:
        heard = threads.map(hear, ends[::-1])
        list(threads.map(say, ends, said))
        assert list(heard) == said


def test_it_waits_as_a_socket_does(ends):
    caller, peer = ends
    caller.settimeout(0.01)
    with pytest.raises(TimeoutError):
        caller.recv(1)
    with pytest.raises(TimeoutError):
        caller.sendall(bytes(64 << 20))
    caller.setblocking(False)
    with pytest.raises(BlockingIOError):
        caller.recv(1)
    caller.setblocking(True)
    threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        caller.recv(1)
    peer.close()
    with pytest.raises(ConnectionError):
        caller.sendall(bytes(1 << 20))
    with pytest.raises(OSError, match="Bad file descriptor"):
        peer.recv(1)


def test_it_tells_of_bytes_that_poll_cannot_see(ends):
    caller, peer = ends
    caller.sendall(b"onetwo")
    assert peer.recv(3) == b"one"
    assert (select.select([peer], [], [], 0)[0], peer.has_unread) == ([], True)
    assert (peer.recv(100), peer.has_unread) == (b"two", False)


def test_a_send_ends_when_a_receive_has_just_sent_its_rest(ends):
    class Drained:
        """The session as `send` sees it, if the other thread's turn comes just after the first flush."""

        has_unsent, send, let_go = True, len, bool

        def flush(self):
            had_unsent, self.has_unsent = self.has_unsent, False
            return not had_unsent

    caller, _ = ends
    caller.settimeout(5)
    caller._tls = Drained()
    assert caller.send(b"four") == 4


def test_nothing_goes_round_tls(ends):
    caller, _ = ends
    with pytest.raises(NotImplementedError):
        caller.sendmsg([b"plain"])
    caller.sendall(b"used")
    with pytest.raises(RuntimeError, match="cannot be detached"):
        caller.detach()


@pytest.mark.parametrize(("fault", "good"), [(changed, []), (replayed, ["once"])])
def test_a_spoilt_message_is_never_unpickled(fault, good, capfd):
    with forwarding("test") as forwarders:
        caller, peer = connect()
    with caller, peer:
        forwarders[0].spoil(fault, "listener")
        messages.send(caller, "once")
        assert [messages.receive(peer) for _ in good] == good
        for end in peer, caller:
            with pytest.raises(ConnectionAbortedError, match="changed or replayed"):
                messages.receive(end)
    assert "shoal: a link with 127.0.0.1 was ended: a message on the link was" in capfd.readouterr().err


def protected_pair():
    near, far = socket.socketpair()
    client = Connection(fileno=near.detach())
    client.protect(b"k" * 32, b"", is_caller=False)
    return client, far


def test_the_session_is_tls_13_with_a_fresh_key_exchange_and_no_early_data():
    client, far = protected_pair()
    with client, far:
        hello = far.recv(10_000)
    assert b"\x00\x2b\x00\x03\x02\x03\x04" in hello  # supported_versions: 1.3 alone
    assert b"\x00\x2d\x00\x02\x01\x01" in hello  # psk_key_exchange_modes: psk_dhe_ke alone
    assert len(hello) == 5 + int.from_bytes(hello[3:5])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_a_certificate_is_no_substitute_for_the_key(tmp_path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    client, far = protected_pair()
    with client, far, ThreadPoolExecutor() as threads:
        server = threads.submit(context.wrap_socket, far, server_side=True)
        with pytest.raises(ConnectionAbortedError, match="certificate verify failed"):
            client.shake_hands()
        assert isinstance(server.exception(), ssl.SSLError)


def test_a_fork_has_no_part_in_it_and_an_exit_outlasts_busy_threads(python):
    def program():
        caller, peer = connect()
        if not (child := os.fork()):
            os._exit(0 if caller.fileno() == peer.fileno() == -1 and not peer.has_unread else 1)
        assert os.waitpid(child, 0)[1] == 0
        caller.sendall(b"still")
        assert peer.recv(5) == b"still"

        def repeat(move, buffer):
            with contextlib.suppress(OSError):
                while move(buffer):
                    moving.set()

        moving = threading.Event()
        for move in caller.send, peer.recv_into:
            threading.Thread(target=repeat, args=(move, bytearray(1 << 20)), daemon=True).start()
        moving.wait()

    python("main.py", files={"main.py": script_of(program)}).finish()


def test_one_machine_needs_no_openssl_and_more_say_what_to_install(drive, monkeypatch):
    def program():
        import numpy as np

        class Model:
            tensor = np.ones(4)

            def weights(self):
                return {"w": self.tensor}

        source, target = (spawn(1, Model, name=name) for name in "ab")
        weights.connect(source, "weights", target, "weights", transport="tcp").push().result()
        print("pushed", flush=True)
        Listener(["127.0.0.1"], b"secret", print)

    monkeypatch.setenv("SHOAL_LIBSSL", "/nowhere/libssl.so.3")
    driver = drive(program)
    driver.expect("pushed")
    driver.finish(1)
    assert "/nowhere/libssl.so.3: cannot open shared object file" in driver.stderr
    assert "Install it (libssl3 with apt" in driver.stderr
