"""Senders and receivers in threads of this process."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

from shoal._net.run_network import RunNetwork
from shoal.weights._transport.connections import Acceptor, Connector
from shoal.weights._transport.round import Round


def join(*ends):
    descriptions = pickle.loads(pickle.dumps([end.describe() for end in ends]))
    for turn, end in enumerate(ends):
        end.connect(descriptions[turn:] + descriptions[:turn])
    return ends


def place(ends, hosts):
    """For their next push, ends with different numbers are on different hosts, and use TCP over loopback."""
    senders, receivers = list(ends[0]._part.senders), list(ends[0]._part.receivers)
    connections = {}
    for end, host in zip(ends, hosts, strict=True):
        kind, side = (Acceptor, senders) if end._is_sender else (Connector, receivers)
        connections[end] = kind(RunNetwork(b"secret", host, "127.0.0.1", 60.0, {}))
        side[end._part.index] = dataclasses.replace(side[end._part.index], site=connections[end].site)
    for end in sorted(ends, key=lambda end: end._is_sender):
        if end._is_sender:
            connections[end].admit(receivers, Round(1, 1))
            connections[end].stop_listening()
        else:
            connections[end].dial(senders, end._part.index, "receiver", Round(1, 1))
        end._transport.find_peers(senders, receivers, connections[end])


def together(*steps):
    """Each step's result or error."""
    with ThreadPoolExecutor(len(steps)) as threads:
        futures = [threads.submit(step) for step in steps]
    return [future.exception() or future.result() for future in futures]


def push(*ends):
    outcomes = together(*(getattr(end, "send", None) or end.receive for end in ends))
    assert not any(isinstance(outcome, BaseException) for outcome in outcomes), outcomes
    return outcomes
