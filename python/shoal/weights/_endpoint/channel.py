"""What channels into meshes and into pools have in common, in the process that pushes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from shoal import _core
from shoal._client import calls
from shoal._client.future import Future
from shoal._client.mesh import Mesh
from shoal._errors import Error
from shoal._util import signals

from .end import Report
from .ends import Setup


class Channel(ABC):
    """A planned way from a mesh's weights into a mesh's or a pool's. A worker may hold it, and push it."""

    __module__ = "shoal.weights"

    def __init__(self, source: Mesh[Any], target: Mesh[Any], setup: Setup, is_closed: bool) -> None:
        self._source, self._target, self._setup, self._is_closed = source, target, setup, is_closed

    @abstractmethod
    def push(self, version: int | None = None) -> Future[Report]:
        """Copies the weights, after this process's earlier calls to both meshes and before its later ones.

        Until every source rank has reached the push, other processes' calls to the target still run. A push
        into a pool waits only for the source's calls, and is done when the source may change its weights.

        Args:
            version: Higher than the last push's. By default, one higher.
        """

    @abstractmethod
    def verify(self) -> Future[None]:
        """Raises, naming the tensors, unless every element of every target equals its source's.

        It takes its turn as a push does, and each rank reads all of its own weights, but none moves.
        """

    def close(self) -> None:
        """Frees its memory in the workers. Pushes that were already made still finish."""
        with signals.held():
            if not self._is_closed:
                self._is_closed = True
                self._note(_core.ChannelEvent.closed)
                self._end()

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise Error("the channel is closed")

    def _note(self, event: _core.ChannelEvent, handle: bytes = b"") -> None:
        self._source._runtime.node.note_channel(event, self._setup.channel, handle, 0)

    def _wait_in_each_source(self, step: Callable[..., object], *args: Any) -> list[_core.Call]:
        ranks = (self._source[rank] for rank in range(len(self._source)))
        waits = [
            calls.RemoteMethod(rank, "push", _core.CallKind.push).send((step, *args), {}) for rank in ranks
        ]
        for wait in waits:
            wait.hush()  # some may be dead
        return waits

    @abstractmethod
    def _end(self) -> None: ...


def send_to_each_rank(mesh: Mesh[Any], step: Callable[..., object], *args: Any) -> list[_core.Call]:
    """For closing. One by one, since some may be dead."""
    return [
        calls.RemoteMethod(mesh[rank], "close", _core.CallKind.push, awaits_only_pushes=True).send_and_forget(
            step, *args
        )
        for rank in range(len(mesh))
    ]


def new_series() -> int:
    return int.from_bytes(os.urandom(8))
