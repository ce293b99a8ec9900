"""What each end of a handshake does with any bytes, before the other has proved itself."""

import contextlib
import socket
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shoal import Unreachable
from shoal._net import handshake
from shoal._net.connection import Connection

SECRET = b"s" * 32
GREETING = handshake._GREETING.pack(handshake._MAGIC, handshake._VERSION, bytes(32), b"calls")


def overwritten(message, at, new):
    return message[:at] + new + message[at + len(new) :]


# Most start from a right greeting, since the magic would stop the rest.
GREETINGS = st.builds(
    overwritten,
    st.just(GREETING),
    st.integers(0, len(GREETING)),
    st.binary(max_size=8),
)
STREAMS = st.binary() | st.builds(bytes.__add__, GREETINGS, st.binary(min_size=32) | st.binary())


def pair():
    near, far = socket.socketpair()
    return Connection(fileno=near.detach()), far


def test_a_listener_admits_no_stranger_and_tells_it_only_a_greeting(fuzzing):
    @fuzzing
    @given(STREAMS, st.integers(1, 200))
    def knock(stream, piece):
        near, far = pair()
        with near, far:
            stranger = handshake._Handshake(near)
            # These two are what a listener's thread survives.
            with pytest.raises((OSError, ValueError)):  # noqa: PT012
                for start in range(0, len(stream), piece):
                    far.sendall(stream[start : start + piece])
                    assert stranger.hear(SECRET) is None
                far.shutdown(socket.SHUT_WR)
                stranger.hear(SECRET)
            near.shutdown(socket.SHUT_WR)
            assert len(far.recv(1000)) in (0, len(GREETING))

    knock()


def test_a_caller_trusts_no_false_listener_and_says_why_in_plain_text(fuzzing):
    @fuzzing
    @given(STREAMS)
    @example(overwritten(GREETING, 8, b"\n"))
    @example(GREETING[:-1] + b"\x80")
    def answer(stream):
        near, far = pair()
        with contextlib.closing(far), mock.patch.object(handshake, "connect", return_value=near):
            far.sendall(stream)
            far.shutdown(socket.SHUT_WR)
            with pytest.raises(Unreachable, match=r"it (is not|has|refused|does not)") as caught:
                handshake.dial("127.0.0.1", 1, SECRET, "calls")
        assert str(caught.value).isprintable()
        assert near.fileno() == -1

    answer()
