"""Senders and receivers in threads of this process."""

import pickle
from concurrent.futures import ThreadPoolExecutor


def join(*ends):
    descriptions = pickle.loads(pickle.dumps([end.describe() for end in ends]))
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
