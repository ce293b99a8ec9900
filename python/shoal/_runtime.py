"""This process's part in a run, whether as the driver or as a worker."""

from __future__ import annotations

import operator
import os
from contextvars import ContextVar
from typing import TYPE_CHECKING

from shoal import _core

from ._errors import Error

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable

PACKAGE = os.path.dirname(os.path.abspath(__file__))

# In a worker: the async method's call that the present task is part of.
serving: ContextVar[_core.WorkItem | None] = ContextVar("serving", default=None)

_actor_loop = operator.attrgetter("actor_loop")
_joined: dict[str, Runtime] = {}
os.register_at_fork(after_in_child=_joined.clear)


class Runtime:
    is_driver = False

    def __init__(self, run: str, folder: str, node: _core.Node) -> None:
        self.run = run
        self.node = node
        self.folder = folder
        self.actor_loop: asyncio.AbstractEventLoop | None = None  # while it runs between work items
        self.figure_names: set[str] = set()  # that this process has logged
        self.cause_of_loss: Callable[[str], str] = lambda _: ""  # in the driver, its engine's
        _joined[run] = self

    @property
    def joined(self) -> bool:
        """False after the run's end, and in a fork."""
        return self.run in _joined

    def leave(self) -> None:
        _joined.pop(self.run, None)


def runtimes() -> list[Runtime]:
    """The latest first."""
    return list(reversed(_joined.values()))


def is_actors_loop(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether it is a worker's own, running between work items."""
    return loop in map(_actor_loop, list(_joined.values()))


def runtime_of(run: str) -> Runtime:
    if run not in _joined:
        raise Error("this handle belongs to a cluster that has stopped, or that this process is no part of")
    return _joined[run]
