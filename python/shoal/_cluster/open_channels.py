"""What restarts and stops mean for a run's weight channels, whichever process connected them."""

import contextlib
import pickle
from collections.abc import Collection, Iterator
from typing import Any, Protocol

from shoal import _core
from shoal._client.mesh import Mesh


class OpenChannel(Protocol):
    _source: Mesh[Any]
    _target: Mesh[Any]

    def close(self) -> None: ...
    def _free_ends(self) -> None: ...
    def _wait_for_snapshots(self) -> list[_core.Call]: ...
    def _note_restart(self, restarted: Collection[int]) -> None: ...
    def _catch_up(self, restarted: Collection[int], living: Collection[tuple[int, int]]) -> None:
        """`living` has each actor's worker and guest."""


class OpenChannels:
    """The sequencer keeps the list. Workers are given by their origins, as meshes know them."""

    def __init__(self, driver: _core.Driver) -> None:
        self._driver = driver
        self._loaded: dict[str, OpenChannel] = {}

    def feeding(self, workers: Collection[int]) -> dict[str, OpenChannel]:
        """Those that have pushed into any of these, with the latest to do so last."""
        return {
            name: channel
            for name, channel in self._list(only_pushed=True).items()
            if not fed_by(channel).isdisjoint(workers)
        }

    @contextlib.contextmanager
    def finishing_snapshots(self, workers: Collection[int], guest: int) -> Iterator[None]:
        """A source that is sending a snapshot is in no call, so this gives it one for a stop to wait for."""
        feeding = [
            one for one in self._list(only_pushed=True).values() if _is_among(one._source, workers, guest)
        ]
        calls = [call for channel in feeding for call in channel._wait_for_snapshots()]
        try:
            yield
        finally:
            for call in calls:
                call.abandon(forgive=True)

    def note_stop(self, workers: Collection[int], guest: int) -> None:
        """Of a guest in these workers, or with 0, of all their actors."""
        for channel in self._list(only_pushed=False).values():
            if _is_among(channel._target, workers, guest):
                channel.close()
            elif _is_among(channel._source, workers, guest):
                channel._free_ends()  # it stays listed, so that a restarted target knows what it lacks

    def _list(self, *, only_pushed: bool) -> dict[str, OpenChannel]:
        listed = self._driver.channels()
        self._loaded = {name: self._loaded.get(name) or pickle.loads(handle) for name, handle, _ in listed}
        return {name: self._loaded[name] for name, _, was_pushed in listed if was_pushed or not only_pushed}


def _is_among(mesh: Mesh[Any], workers: Collection[int], guest: int) -> bool:
    return guest in (0, mesh._guest) and not set(mesh._workers).isdisjoint(workers)


def fed_by(channel: OpenChannel) -> set[int]:
    """An actor that is also a source must be able to load its weights by a call."""
    source, target = channel._source, channel._target
    return set(target._workers) - set(source._workers if source._guest == target._guest else ())
