"""A channel into a pool, as the process that pushes sees it."""

import contextlib
import pickle
import threading
from collections.abc import Collection
from typing import Any

from shoal import _core
from shoal._client import calls
from shoal._client.future import Future
from shoal._client.markers import After, each
from shoal._client.mesh import Mesh
from shoal._client.pool import Pool
from shoal._errors import Error
from shoal._serde.pickling import dumps_in_band

from ..._plan.description import share_tables
from ..._transport.round import checked_version
from ..channel import Channel, new_series, send_to_each_rank
from ..end import Report
from ..ends import Setup
from . import source as steps
from .protocol import Coordinator

_PUSH_STEP = f"{steps.__name__}:{steps.push.__name__}"  # by name, so that the call needs no pickler


class PoolChannel(Channel):
    """A push is a call on the source alone, which then does as the coordinator says."""

    def __init__(self, source: Mesh[Any], pool: Pool[Any], setup: Setup, is_closed: bool = False) -> None:
        assert isinstance(pool._mesh, Mesh)
        super().__init__(source, pool._mesh, setup, is_closed)
        self._pool, self._name = pool, (pool._number, setup.channel)
        self._coordinator = Coordinator(*self._name, source._runtime)
        self._push = self._on_source("push")

    def push(self, version: int | None = None) -> Future[Report]:
        named = checked_version(version)
        self._refuse_if_closed()
        self._note(_core.ChannelEvent.pushed)
        return calls.returning_future(self._push, _report_of)(_PUSH_STEP, *self._name, new_series(), named)

    def verify(self) -> Future[None]:
        self._refuse_if_closed()
        sums = Future(self._on_source("verify").send((steps.checksums, *self._name, new_series()), {}), list)
        first = calls.RemoteMethod(self._source[0], "verify", _core.CallKind.push)
        return Future(first.send((steps.compare, self._setup.channel, After(sums)), {}), lambda _: None)

    def __reduce__(self) -> tuple[Any, ...]:
        return PoolChannel, (self._source, self._pool, self._setup, self._is_closed)

    def _on_source(self, label: str, **options: Any) -> calls.RemoteMethod:
        """Its ranks wait for each other in these calls, if there are several."""
        source = self._source._like(self._source.shape, self._source._workers, None)
        sources = len(source) if len(source) > 1 else 0
        return calls.RemoteMethod(source, label, _core.CallKind.push, sources=sources, **options)

    def _end(self) -> None:
        """The word goes by way of the source, behind the pushes that were made, unless that has ended."""
        (sent,) = send_to_each_rank(self._source[0], steps.note_close, *self._name)

        def tell_if_lost() -> None:
            with contextlib.suppress(Error):
                if sent.values(None) is None:
                    self._coordinator.tell("close")

        threading.Thread(target=tell_if_lost, name="shoal-close", daemon=True).start()

    # What the driver asks of it.

    def _free_ends(self) -> None:
        send_to_each_rank(self._source, steps.close, self._setup.channel)

    def _wait_for_snapshots(self) -> list[_core.Call]:
        return self._wait_in_each_source(steps.wait_for_members, *self._name)

    def _note_restart(self, restarted: Collection[int]) -> None:
        """The pool takes in the new workers, and its coordinator feeds them."""

    def _catch_up(self, restarted: Collection[int], living: Collection[tuple[int, int]]) -> None:
        """The same."""

    def _push_if_needed(self) -> _core.Call:
        """It waits for none of the source's async calls, which may never end."""
        remote = self._on_source("push", awaits_only_pushes=True)
        return remote.send_and_forget(steps.push_if_needed, self._setup.channel, new_series())


def connect_pool(source: Mesh[Any], pool: Pool[Any], setup: Setup) -> Channel:
    if not set(source._workers).isdisjoint(pool._mesh._workers):
        raise ValueError(
            f"{source.name} cannot feed pool '{pool.name}' from that pool's own workers, which are replaced "
            "when they fail. Spawn it with beside= instead."
        )
    channel = PoolChannel(source, pool, setup)
    try:
        arguments = steps.describe, setup, pool._number, each(list(range(len(source))))
        senders = Future(channel._on_source("connect").send(arguments, {}), list).result()
        channel._setup = setup._replace(descriptions=pickle.dumps(share_tables(senders)))
        handle = dumps_in_band(channel)
        channel._coordinator.ask("connect", handle)
        channel._note(_core.ChannelEvent.connected, handle)
    except BaseException:
        channel.close()
        channel._free_ends()
        raise
    return channel


def _report_of(results: list[steps.Result]) -> Report:
    if isinstance(result := results[0], str):
        raise Error(f"the push failed: {result}")
    return Report(*result)
