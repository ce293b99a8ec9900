"""This process's part in a run, whether as the driver or as a worker."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from . import _core
from ._errors import Error

if TYPE_CHECKING:
    import asyncio

    from ._keeper import Keeper

_joined: dict[str, Runtime] = {}
os.register_at_fork(after_in_child=_joined.clear)


class Runtime:
    def __init__(self, run: str, folder: str, node: _core.Node, keeper: Keeper | None = None) -> None:
        self.run = run
        self.node = node
        self.folder = folder
        self.keeper = keeper  # only the driver has one
        self.actor_loop: asyncio.AbstractEventLoop | None = None  # while it runs between turns
        _joined[run] = self

    @property
    def joined(self) -> bool:
        """False after the run's end, and in a fork."""
        return self.run in _joined

    def leave(self) -> None:
        _joined.pop(self.run, None)

    def dump(self, value: object) -> _core.Blob:
        blob = _core.dump_plain(self.node, value)
        if blob is None:
            from ._pickling import Pickler  # slow to import, and many workers never need it

            return Pickler(self).pack(value)
        return blob


def runtimes() -> list[Runtime]:
    """The latest first."""
    return list(reversed(_joined.values()))


def runtime_of(run: str) -> Runtime:
    if run not in _joined:
        raise Error("this mesh belongs to a cluster that has stopped, or that this process is no part of")
    return _joined[run]
