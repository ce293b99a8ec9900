"""Senders and receivers in threads of this process."""

import dataclasses
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock


def described(end, host=None):
    """Ends with different hosts use TCP between them, over loopback."""
    with mock.patch.dict(os.environ, SHOAL_ADDRESS="127.0.0.1"):
        description = end.describe()
    return description if host is None else on_host(description, host)


def on_host(description, host):
    return dataclasses.replace(description, site=description.site._replace(host=f"host {host}"))


def join(*ends, hosts=None):
    descriptions = pickle.loads(pickle.dumps(list(map(described, ends, hosts or [None] * len(ends)))))
    for turn, end in enumerate(ends):
        end.connect(descriptions[turn:] + descriptions[:turn])
    return ends


def together(*steps):
    """Each step's result or error."""
    with ThreadPoolExecutor(len(steps)) as threads:
        futures = [threads.submit(step) for step in steps]
    return [future.exception() or future.result() for future in futures]


def push(*ends):
    outcomes = together(*(getattr(end, "send", None) or end.receive for end in ends))
    assert not any(isinstance(outcome, BaseException) for outcome in outcomes), outcomes
    return outcomes
