"""What a channel's workers and its coordinator say to each other. Only built-in types travel, for speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from shoal import _core
from shoal._runtime import Runtime

from ..._errors import Refused
from ..._transport.round import SLICE_SECONDS
from ..ends import own_run

# The roles of ends. A worker has at most one end in each.
SOURCE, SNAPSHOT, PEER, TARGET = "source", "snapshot", "peer", "target"

# Whose fault a failed transfer is, as one end sees it.
OWN_FAULT, FEEDERS_FAULT, NO_FAULT = "own", "feeder's", "another end's"

# What a source is told to do next.
SEND, KEEP, FINISH, FAIL = "send", "keep", "finish", "fail"

# What a member's rank is told after a transfer, unless it gets another.
RESUME, WAIT, WAIT_TORN = "resume", "wait", "wait torn"


class Order(NamedTuple):
    """To take part in a transfer. An end asks for the plan or the meeting only if it has another."""

    series: int
    version: int
    plan: int
    meeting: int


class Outcome(NamedTuple):
    series: int
    fault: str = ""
    error: str = ""
    is_torn: bool = False
    bytes_moved: int = 0
    transports: tuple[tuple[str, str], ...] = ()


class Coordinator:
    """The channel's coordinator, as a worker reaches it. Its methods `on_<verb>` get these messages."""

    def __init__(self, pool: int, channel: str, runtime: Runtime | None = None) -> None:
        self._runtime, self._channel = runtime or own_run(), channel
        self._route = self._runtime.node.pool_route(pool, _core.CallKind.request, "push", False, 0)

    def tell(self, verb: str, *args: Any) -> None:
        submit(self._runtime, self._route, "tell", self._channel, verb, *args).hush()

    def ask(self, verb: str, *args: Any, is_given_up: Callable[[], bool] | None = None) -> Any:
        """Raises once the pool or the channel is closed."""
        call = submit(self._runtime, self._route, "ask", self._channel, verb, *args)
        while is_given_up and not call.wait(SLICE_SECONDS):
            if is_given_up():
                call.hush()
                raise Refused("the push failed while waiting for the source's other ranks")
        if (values := call.values(None)) is not None:
            return values[0]
        from shoal._client.future import Future

        return Future(call, list).result()


def submit(runtime: Runtime, route: _core.Route, *args: Any) -> _core.Call:
    if call := route.submit_plain(args, {}):
        return call
    from shoal._serde.pickling import Pickler

    return route.submit(Pickler(runtime).pack((args, {})), [], [], 0)
