"""Marks the environment that a worker runs in as in use."""

import fcntl
import os

# What an environment was built from. Its time is that of the last use, and its lock is held by each user.
RECORD = "shoal-environment.json"


def hold(prefix: str) -> None:
    """Keeps the environment from being pruned while this process lives. Any other prefix is left alone."""
    try:
        record = os.open(os.path.join(prefix, RECORD), os.O_RDONLY)  # never closed
        fcntl.flock(record, fcntl.LOCK_SH)
        os.utime(record)
    except OSError:  # not one of Shoal's, or on a read-only image
        pass
