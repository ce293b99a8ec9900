"""A user's file whose function cannot be pickled by value."""

import threading

LOCK = threading.Lock()


def guarded(value):
    with LOCK:
        return value
