"""Moves a worker to the NUMA nodes that its driver chose for it."""

import contextlib
import functools
import os

from shoal import _core

from .ranges import numbers_in

# What this process could use before it was bound, and so shares with the other workers of its host.
unbound_cpus = functools.cache(_core.usable_cpus)


def bind(binding: str) -> None:
    """To nodes and their CPUs, as in "1:32-63". Threads and children that start later inherit both."""
    nodes, cpus = map(numbers_in, binding.split(":"))
    unbound_cpus()
    with contextlib.suppress(OSError):  # it only runs slower where that is forbidden
        if not cpus <= os.sched_getaffinity(0):  # a wrapper has bound it otherwise
            return
        os.sched_setaffinity(0, cpus)
        if len(nodes) == 1:  # of several, the default takes the one that a thread is running on
            _core.prefer_memory_of(*nodes)
