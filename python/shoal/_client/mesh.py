"""A handle on a group of actors."""

from __future__ import annotations

import builtins
import operator
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from shoal._client import calls, layout
from shoal._client.driver_runtime import Controller, DriverRuntime
from shoal._client.future import Future, Stream
from shoal._client.layout import Layout
from shoal._client.mesh_ref import MeshRef
from shoal._client.pool import Pool
from shoal._errors import Error
from shoal._runtime import runtime_of, runtimes
from shoal._util.checks import checked_count, checked_seconds
from shoal._util.shapes import FLAT_AXIS

if TYPE_CHECKING:
    from shoal._observe.records.status import WorkerStatus

T_co = TypeVar("T_co", covariant=True)
B = TypeVar("B")
R = TypeVar("R")
P = ParamSpec("P")

_MOST_REMEMBERED = 256


class Mesh(MeshRef, Generic[T_co]):
    """Actors of one class, one in each worker, arranged along named axes.

    A method is given as `Class.method` or by name. A mesh can be passed to a worker and called from there.
    """

    __module__ = "shoal"

    @overload
    def all(
        self, method: Callable[Concatenate[T_co, P], Coroutine[Any, Any, R]]
    ) -> Callable[P, Future[list[R]]]: ...
    @overload
    def all(self, method: Callable[Concatenate[T_co, P], R]) -> Callable[P, Future[list[R]]]: ...
    @overload
    def all(self, method: str) -> Callable[..., Future[list[Any]]]: ...
    def all(self, method: Any) -> Any:
        """Every rank runs the method. Results come in rank order."""
        return self._prepare(calls.call_all, method, None)

    @overload
    def one(
        self,
        method: Callable[Concatenate[T_co, P], Coroutine[Any, Any, R]],
        along: str | Layout | None = None,
    ) -> Callable[P, Future[R]]: ...
    @overload
    def one(
        self, method: Callable[Concatenate[T_co, P], R], along: str | Layout | None = None
    ) -> Callable[P, Future[R]]: ...
    @overload
    def one(self, method: str, along: str | Layout | None = None) -> Callable[..., Future[Any]]: ...
    def one(self, method: Any, along: str | Layout | None = None) -> Any:
        """The least busy rank runs the method.

        On a mesh with several axes `along` is required, and the least busy group runs it together.
        """
        return self._prepare(calls.call_one, method, along)

    @overload
    def map(
        self,
        method: Callable[Concatenate[T_co, B, P], Coroutine[Any, Any, R]],
        along: str | Layout | None = None,
    ) -> Callable[Concatenate[B | Future[B], P], Future[R]]: ...
    @overload
    def map(
        self, method: Callable[Concatenate[T_co, B, P], R], along: str | Layout | None = None
    ) -> Callable[Concatenate[B | Future[B], P], Future[R]]: ...
    @overload
    def map(self, method: str, along: str | Layout | None = None) -> Callable[..., Future[Any]]: ...
    def map(self, method: Any, along: str | Layout | None = None) -> Any:
        """Cuts the first argument by rows, and joins the results in the rows' first order.

        The first argument is a batch, a Future of one, or `rows(...)` of either to set options. `along` may
        be left out on a mesh with one axis.
        """
        return self._prepare(calls.call_map, method, along)

    @overload
    def stream(
        self, method: Callable[Concatenate[T_co, P], AsyncIterator[R]], along: str | Layout | None = None
    ) -> Callable[P, Stream[R]]: ...
    @overload
    def stream(
        self, method: Callable[Concatenate[T_co, P], Iterator[R]], along: str | Layout | None = None
    ) -> Callable[P, Stream[R]]: ...
    @overload
    def stream(self, method: str, along: str | Layout | None = None) -> Callable[..., Stream[Any]]: ...
    def stream(self, method: Any, along: str | Layout | None = None) -> Any:
        """As `one`, for a generator. Items arrive as they are made. If the reader lags, other calls run."""
        return self._prepare(calls.call_stream, method, along)

    def pool(self, along: str | Layout | None = None, *, limit: int | None = None) -> Pool[T_co]:
        """These workers, as a pool whose members stand in for each other and are replaced if they die.

        If they are a pool already, a call with no arguments gives that pool.

        Args:
            along: Each group is one member, such as an engine's tensor-parallel ranks. It may be left out
                on a mesh with one axis.
            limit: How many async calls a member runs at once. By default any number. Plain methods run one
                at a time.
        """
        most = 0 if limit is None else checked_count("limit", limit)
        controller = self._controller("make a pool of")
        number = controller.pool_of(self) if along is None and limit is None else None
        if number is None:
            number = controller.open_pool(self, layout.resolve(self, along), along, most)
        return Pool(self, number)

    def with_deadline(self, seconds: float) -> Mesh[T_co]:
        """The same mesh, but a worker that spends longer than this in a call made through it is ended.

        The time counts from when the worker starts the call, and for a stream, from each item to the next.
        """
        seconds = checked_seconds("a deadline", seconds)
        return self._variant(self.shape, self._workers, seconds)

    def slice(self, /, **axes: int | builtins.slice) -> Mesh[T_co]:
        """The ranks at these indices. An axis given a number is dropped, as in NumPy."""
        kept = {axis: range(size) for axis, size in self.shape.items()}
        for axis, index in axes.items():
            if isinstance(index, builtins.slice):
                kept[axis] = range(layout.size_along(self, axis))[index]
            elif hasattr(index, "__index__"):
                start = layout.index_along(self, axis, index)
                kept[axis] = range(start, start + 1)
            else:
                raise TypeError(f"slice() takes a number or a slice for each axis, not {axis}={index!r}")
        ranks = [0]
        for axis, indices in kept.items():
            ranks = [rank * self.shape[axis] + index for rank in ranks for index in indices]
        dropped = {axis for axis, index in axes.items() if not isinstance(index, builtins.slice)}
        return self._part(
            ranks, {axis: len(indices) for axis, indices in kept.items() if axis not in dropped}
        )

    def __getitem__(self, ranks: int | builtins.slice | Sequence[int]) -> Mesh[T_co]:
        """These ranks, in this order, as a mesh with one axis."""
        every = range(len(self))
        if isinstance(ranks, builtins.slice):
            return self._part(every[ranks], {})
        if isinstance(ranks, tuple) and len(self.shape) > 1:
            raise TypeError("mesh[a, b] could mean ranks or coordinates; write mesh[[a, b]] or use slice()")
        try:
            listed: Any = ranks if getattr(ranks, "ndim", hasattr(ranks, "__iter__")) else [ranks]
            chosen = [every[_as_rank(rank)] for rank in listed]
        except IndexError:
            raise IndexError(f"mesh '{self.name}' has {len(self)} ranks, so {ranks} is outside it") from None
        except TypeError:
            raise TypeError(f"mesh[...] takes ranks, not {ranks!r}; for an axis, use slice()") from None
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"a rank can be in a mesh only once, not as in {ranks}")
        return self._part(chosen, {})

    def __len__(self) -> int:
        return self._size

    def ready(self, timeout: float | None = None) -> Self:
        """Waits until every constructor has returned, and raises the error of one that failed.

        Calls need not wait for this: they queue behind the constructor.
        """
        for construction in self._constructions():
            started = time.monotonic()
            construction.result(timeout)
            if timeout is not None:
                timeout = max(0, timeout - (time.monotonic() - started))
        return self

    async def ready_async(self) -> Self:
        """As `ready`, without blocking the event loop."""
        for construction in self._constructions():
            await construction
        return self

    def status(self) -> list[WorkerStatus]:
        """What each worker is doing. It answers at once, whatever they are stuck in."""
        from shoal._observe.records.runs import status_of

        return status_of(self._runtime, self._workers)

    def variables(self) -> list[Mapping[str, str]]:
        """Each rank's environment variables at its start. Printed, a rank's say where they came from."""
        return self._controller("list the variables of").variables_of(self)

    def restart(self, *, only_dead: bool = False) -> None:
        """Replaces these workers with new ones, made with the same arguments, and returns at once.

        Handles, slices and channels stay valid, and later calls queue behind the new constructors. On a
        slice it replaces only those ranks. Meshes that share these processes are made again too.

        Args:
            only_dead: Leave the living alone. This suits workers that share no process group.
        """
        self._controller("restart").restart(self, only_dead)

    def stop(self, *, wait: bool | None = None) -> None:
        """Waits for the calls already made to this mesh, runs shutdown hooks, and ends the workers.

        Of a mesh `inside` another, it removes only the actors, once the driver's earlier calls there have
        started. Its async calls and streams that are still open then fail. If the mesh is a pool, the
        pool's calls are cancelled, and members that were added end too.

        Args:
            wait: As for `Cluster.stop`.
        """
        if len(self) < self._whole:
            raise ValueError(f"this is a slice of mesh '{self.name}'; only the whole mesh can be stopped")
        self._controller("stop").stop(self, wait)

    async def stop_async(self, *, wait: bool | None = None) -> None:
        """As `stop`, without blocking the event loop."""
        from shoal._client.awaiting import in_a_thread

        should_wait = self._controller("stop").should_wait(wait)
        await in_a_thread(lambda: self.stop(wait=should_wait))

    def __repr__(self) -> str:
        part = f", {len(self)} of its {self._whole} ranks" if len(self) < self._whole else ""
        return f"<shoal.Mesh '{self.name}' of {self._actor.name} {dict(self.shape)}{part}>"

    def __reduce__(self) -> tuple[Any, ...]:
        in_order = range(self._workers[0], self._workers[0] + self._size)  # every worker may be sent this
        workers = in_order if tuple(in_order) == self._workers else self._workers
        fields = self.name, self.shape, workers, self._actor, self._whole, self._deadline, self._guest
        return _rejoin, (self._runtime.run, *fields)

    def _constructions(self) -> list[Future[Any]]:
        known = self._controller("wait for").constructions_of(self) if self._runtime.is_driver else []
        return known or [calls.call_nothing(self)]

    def _controller(self, verb: str) -> Controller:
        if not isinstance(self._runtime, DriverRuntime):
            raise Error(f"only the driver can {verb} mesh '{self.name}'")
        return self._runtime.controller

    def _like(self, shape: Mapping[str, int], workers: Sequence[int], deadline: float | None) -> Mesh[T_co]:
        return Mesh(self._runtime, self.name, shape, workers, self._actor, self._whole, deadline, self._guest)

    def _part(self, ranks: Sequence[int], shape: Mapping[str, int]) -> Mesh[T_co]:
        if not ranks:
            raise ValueError(f"this slice of mesh '{self.name}' has no ranks")
        workers = tuple(self._workers[rank] for rank in ranks)
        return self._variant(shape or {FLAT_AXIS: len(workers)}, workers, self._deadline)

    def _variant(
        self, shape: Mapping[str, int], workers: Sequence[int], deadline: float | None
    ) -> Mesh[T_co]:
        key = (workers, deadline, *shape.items())
        known: Mesh[T_co] | None = self._remembered.get(key)
        return known or self._remember(key, self._like(shape, workers, deadline))

    def _prepare(
        self, verb: Callable[[Mesh[Any], str, Any], Any], method: Any, along: str | Layout | None
    ) -> Any:
        try:
            return self._remembered[verb, method, along]
        except (KeyError, TypeError):
            pass
        call = verb(self, self._actor.method_name(method), along)
        calls.awaiting_arguments(call, ("result", "done", "cancel"), "mesh.all(Class.method)(...)")
        return self._remember((verb, method, along), call)

    def _remember(self, key: Any, value: R) -> R:
        if len(self._remembered) >= _MOST_REMEMBERED:
            self._remembered = {}
        self._remembered[key] = value
        return value


def _as_rank(rank: Any) -> int:
    if isinstance(rank, bool):  # a mask would pass for ranks 0 and 1
        raise TypeError
    return operator.index(rank)


def _rejoin(run: str, *fields: Any) -> Mesh[Any]:
    return Mesh(runtime_of(run), *fields)


def find(name: str) -> Mesh[Any]:
    """The mesh with this name, in the driver or in a worker."""
    if not isinstance(name, str):
        raise TypeError(f"find() takes a mesh's name, not {name!r}")
    for runtime in runtimes():
        mesh: Mesh[Any] | None = runtime.node.find_mesh(name)
        if mesh is None and isinstance(runtime, DriverRuntime):
            mesh = runtime.controller.pooled_mesh(name)
        if mesh is not None:
            return mesh
    where = "" if runtimes() else "; this process has not started a cluster"
    raise Error(f"no running mesh is named {name!r}{where}")
