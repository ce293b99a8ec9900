"""A handle on workers that stand in for each other."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from shoal import _core
from shoal._client import calls, keys
from shoal._client.future import Future, Stream
from shoal._client.mesh_ref import MeshRef
from shoal._util.checks import checked_count, checked_seconds

T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
P = ParamSpec("P")

_MOST_REMEMBERED = 256


class Pool(Generic[T_co]):
    """A call gets a member only when one has room, so a slow, hung or dead member holds up no other call.

    Get it from `mesh.pool()`. A member that dies is replaced. Only calls that had started on it fail, and
    none is run twice. A pool can be passed to a worker, and called or resized from there.
    """

    __module__ = "shoal"

    def __init__(self, mesh: MeshRef, number: int) -> None:
        self.name = mesh.name
        self._mesh, self._number = mesh, number
        self._remembered: dict[Any, tuple[calls.RemoteMethod, Any]] = {}

    @overload
    def call(
        self,
        method: Callable[Concatenate[T_co, P], Coroutine[Any, Any, R]],
        *,
        key: Hashable | None = None,
        deadline: float | None = None,
    ) -> Callable[P, Future[R]]: ...
    @overload
    def call(
        self,
        method: Callable[Concatenate[T_co, P], R],
        *,
        key: Hashable | None = None,
        deadline: float | None = None,
    ) -> Callable[P, Future[R]]: ...
    @overload
    def call(
        self, method: str, *, key: Hashable | None = None, deadline: float | None = None
    ) -> Callable[..., Future[Any]]: ...
    def call(self, method: Any, *, key: Hashable | None = None, deadline: float | None = None) -> Any:
        """The first member to have room runs the method.

        Args:
            key: Calls with equal keys wait for the member that got the first. If that is lost, the next
                raises `KeyMoved`.
            deadline: Seconds from the call's start, after which it raises `DeadlineExceeded`. An async method
                is cancelled. The member is killed only if the method is plain, or goes on for 3 s more.
        """
        return self._prepare(_core.CallKind.method, method, key, deadline)

    @overload
    def stream(
        self,
        method: Callable[Concatenate[T_co, P], Iterator[R] | AsyncIterator[R]],
        *,
        key: Hashable | None = None,
    ) -> Callable[P, Stream[R]]: ...
    @overload
    def stream(self, method: str, *, key: Hashable | None = None) -> Callable[..., Stream[Any]]: ...
    def stream(self, method: Any, *, key: Hashable | None = None) -> Any:
        """As `call`, for a generator, which counts as a running call until it ends or is closed."""
        return self._prepare(_core.CallKind.stream, method, key, None)

    @overload
    def all(
        self, method: Callable[Concatenate[T_co, P], Coroutine[Any, Any, R]]
    ) -> Callable[P, Future[list[R]]]: ...
    @overload
    def all(self, method: Callable[Concatenate[T_co, P], R]) -> Callable[P, Future[list[R]]]: ...
    @overload
    def all(self, method: str) -> Callable[..., Future[list[Any]]]: ...
    def all(self, method: Any) -> Any:
        """Each member that lives at the time of the call runs the method, without waiting for room."""
        remote = self._remote(_core.CallKind.method, self._mesh._actor.method_name(method), one_member=False)
        return _explaining(calls.returning_future(remote, list))

    def release(self, key: Hashable) -> None:
        """Forgets which member has the key. Calls that were already made with it still go there."""
        self._mesh._runtime.node.release_key(self._number, keys.text_of(key))

    def resize(self, members: int) -> Future[None]:
        """Done when new members serve, and those that leave have finished their calls and ended."""
        return self._request("resize", checked_count("a pool's size", members))

    @property
    def replaced(self) -> int:
        """How many members have died or been killed so far, as in `shoal status`. It waits for no resize."""
        return int(self._request("replaced").result())

    def __len__(self) -> int:
        """Its members, with those that are starting and without those that are leaving."""
        return self._mesh._runtime.node.count(_core.Counted.members, self._number)

    def __repr__(self) -> str:
        return f"<shoal.Pool '{self.name}' of {self._mesh._actor.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._mesh, self._number)

    def _request(self, name: str, *args: Any) -> Future[Any]:
        """Of the pool's supervisor, in the driver."""
        return calls.returning_future(self._remote(_core.CallKind.request, name, one_member=False))(
            name, *args
        )

    def _remote(
        self, kind: _core.CallKind, method: str, deadline: float | None = None, *, one_member: bool = True
    ) -> calls.RemoteMethod:
        seconds = self._mesh._deadline or 0 if deadline is None else checked_seconds("a deadline", deadline)
        route = self._mesh._runtime.node.pool_route(
            self._number, kind, method, one_member, round(seconds * 1e9)
        )
        return calls.RemoteMethod(self._mesh, method, one_group=True, route=route)

    def _prepare(
        self, kind: _core.CallKind, method: Any, key: Hashable | None, deadline: float | None
    ) -> Any:
        returning = calls.returning_stream if kind is _core.CallKind.stream else calls.returning_future
        try:
            remote, call = self._remembered[kind, method, deadline]
        except (KeyError, TypeError):
            remote = self._remote(kind, self._mesh._actor.method_name(method), deadline)
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered = {}
            _, call = self._remembered[kind, method, deadline] = remote, _explaining(returning(remote))
        return call if key is None else _explaining(returning(remote.with_key(keys.text_of(key))))


def _explaining(call: Callable[..., Any]) -> Callable[..., Any]:
    return calls.awaiting_arguments(call, ("result", "done", "cancel"), "pool.call(Class.method)(...)")
