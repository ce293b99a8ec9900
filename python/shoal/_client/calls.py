"""What `all`, `one`, `map` and `stream` return: functions that take the user's arguments and send a call."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from shoal import _core
from shoal._client.future import Future, Stream
from shoal._client.layout import Layout, resolve
from shoal._client.markers import After, Rows
from shoal._client.mesh_ref import MeshRef
from shoal._serde.batch.cutting import Cut
from shoal._serde.batch.flat import join_results

F = TypeVar("F", bound=Callable[..., Any])

Packed = tuple[_core.Blob, list[list[_core.Blob]], list[_core.Call]]  # arguments, pieces by rank, inputs

_first = operator.itemgetter(0)


class RemoteMethod:
    """One method of one mesh, called in one way."""

    def __init__(
        self,
        mesh: MeshRef,
        method: str,
        kind: _core.CallKind = _core.CallKind.method,
        layout: Layout | None = None,
        *,
        one_group: bool = False,
        sources: int = 0,
        awaits_only_pushes: bool = False,
        needs: Sequence[int] = (),
        route: _core.Route | None = None,
    ) -> None:
        """With no layout, every rank answers. A push's `sources` come first. A pool has its own route."""
        if route is None:
            layout = layout or Layout(range(mesh._size), [True] * mesh._size)
            targets = list(zip(mesh._workers, layout.group, layout.answers, strict=True))
            deadline = round((mesh._deadline or 0) * 1e9)
            guest = mesh._guest, mesh.name if mesh._guest else ""
            route = mesh._runtime.node.route(
                kind, method, targets, one_group, deadline, sources, awaits_only_pushes, needs, *guest
            )
        self.route = route
        self._mesh = mesh
        self._method = method
        self._one_group = one_group

    def with_key(self, key: str) -> RemoteMethod:
        return RemoteMethod(self._mesh, self._method, one_group=True, route=self.route.with_key(key))

    def pack(self, args: tuple[Any, ...], kwargs: dict[str, Any], leading: Rows | None = None) -> Packed:
        from shoal._client.packing import Packer

        packer = Packer(self._mesh, whole_mesh=not self._one_group, leading=leading)
        arguments = packer.pack(args, kwargs, self._describe_argument)
        return arguments, packer.pieces if packer.pieces[0] else [], packer.inputs

    def send(self, args: tuple[Any, ...], kwargs: dict[str, Any], leading: Rows | None = None) -> _core.Call:
        began = time.monotonic_ns()
        return self.route.submit(*self.pack(args, kwargs, leading), time.monotonic_ns() - began)

    def send_and_forget(self, *args: Any) -> _core.Call:
        """A call of Shoal's own, which nobody reads and the program can end without."""
        call = self.send(args, {})
        call.abandon(forgive=True)
        return call

    def _describe_argument(self, key: int | str) -> str:
        if isinstance(key, str):
            return f"argument {key!r} of {self._method}()"
        name = self._mesh._actor.parameter_name(self._method, key)
        return f"argument {key + 1}{f' ({name!r})' if name else ''} of {self._method}()"


def awaiting_arguments(function: F, mistakes: tuple[str, ...], example: str) -> F:
    """Explains the slip of leaving out the second parentheses, when the next step is one of `mistakes`."""

    def explain(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"nothing was started: the arguments go in second parentheses, as in {example}")

    vars(function).update(dict.fromkeys(mistakes, explain))
    return function


def returning_future(
    remote: RemoteMethod, combine: Callable[[list[Any]], Any] = _first
) -> Callable[..., Future[Any]]:
    submit_plain = remote.route.submit_plain

    def call(*args: Any, **kwargs: Any) -> Future[Any]:
        return Future(submit_plain(args, kwargs) or remote.send(args, kwargs), combine)

    return call


def call_all(mesh: MeshRef, method: str, along: None) -> Callable[..., Future[Any]]:
    return returning_future(RemoteMethod(mesh, method), list)


def call_nothing(mesh: MeshRef) -> Future[Any]:
    """Done when every rank has reached it."""
    return call_all(mesh, "__sizeof__", None)()


def call_one(mesh: MeshRef, method: str, along: str | Layout | None) -> Callable[..., Future[Any]]:
    return returning_future(RemoteMethod(mesh, method, layout=resolve(mesh, along), one_group=True))


def call_stream(mesh: MeshRef, method: str, along: str | Layout | None) -> Callable[..., Stream[Any]]:
    return returning_stream(
        RemoteMethod(mesh, method, _core.CallKind.stream, resolve(mesh, along), one_group=True)
    )


def returning_stream(remote: RemoteMethod) -> Callable[..., Stream[Any]]:
    def call(*args: Any, **kwargs: Any) -> Stream[Any]:
        return Stream(remote.route.submit_plain(args, kwargs) or remote.send(args, kwargs))

    return call


def call_map(mesh: MeshRef, method: str, along: str | Layout | None) -> Callable[..., Future[Any]]:
    # On several axes, the batch's own rows() may be what names one.
    usual = None if along is None and len(mesh.shape) > 1 else resolve(mesh, along)
    usual_remote = RemoteMethod(mesh, method, layout=usual)

    def call(*args: Any, **kwargs: Any) -> Future[Any]:
        if not args:
            raise TypeError(f"map({method}) needs the batch as its first positional argument")
        batch = args[0].future if isinstance(args[0], After) else args[0]
        given = batch if isinstance(batch, Rows) else Rows(batch, None, Cut())
        layout = usual if given.along is None and usual else resolve(mesh, given.along)
        if along is not None and layout != usual:
            raise ValueError(f"map({method}) goes along {along!r}, but its rows() go along {given.along!r}")
        remote = usual_remote if layout == usual else RemoteMethod(mesh, method, layout=layout)
        leading = Rows(given.batch, layout, given.cut)
        return Future(remote.send((leading, *args[1:]), kwargs, leading), join_results)

    return call
