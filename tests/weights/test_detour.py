"""A receiver's sockets to its sources, with the test as those sources."""

import contextlib
import os
import queue
from types import SimpleNamespace

import pytest

from shoal._errors import Error
from shoal._net.handshake import Listener, dial

pytest.importorskip("torch")

from shoal.weights._transport.detour import _NOTE, ReceiverDetour


@pytest.fixture
def begun():
    """A receiver of two sources, their ends, and the purposes that it gave."""
    admitted, sources, purposes = queue.SimpleQueue(), [], set()
    with contextlib.ExitStack() as stack:
        listener = Listener(["127.0.0.1"], b"secret", lambda _, peer: admitted.put(peer))
        stack.callback(listener.close)

        def call(_, purpose):
            own = stack.enter_context(dial("127.0.0.1", listener.ports["127.0.0.1"], b"secret", purpose))
            sources.append(stack.enter_context(admitted.get()))
            purposes.add(purpose)
            return own

        topology = SimpleNamespace(ends=dict.fromkeys(range(3), SimpleNamespace(label="an end")), senders=2)
        detour = ReceiverDetour(topology, 2, SimpleNamespace(call=call, lost_after=5), "name")
        detour.begin(SimpleNamespace(series=1, number=1))
        yield detour, sources, purposes


def test_each_source_has_a_purpose_of_its_own(begun):
    _, sources, purposes = begun
    assert len(purposes) == len(sources) == 2


@pytest.mark.parametrize("note_bytes", [0, 10, _NOTE.size])
def test_part_of_a_record_leaves_the_time_out_to_the_caller(begun, note_bytes):
    def wait(step):
        if not step(0.05):
            raise Error("the caller's time-out")

    detour, (source, _), _ = begun
    source.sendall(_NOTE.pack(1, 1, 100, True)[:note_bytes])
    os.write(source.fileno(), b"\x17\x03\x03\x00\x75 and no more")
    with pytest.raises(Error, match="the caller's time-out"):
        detour.fetch(0, 0, 100, wait)
