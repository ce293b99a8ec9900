"""Calls to workers, as verl makes them to Ray's actors."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import ray

import shoal

from ._actor import WorkerActor, outgoing
from ._refs import Call, Ref


class WorkerHandle:
    """One worker, called as a Ray actor is: `handle.method.remote(...)`."""

    def __init__(self, mesh: shoal.Mesh[Any], rank: int) -> None:
        self._mesh, self._rank = mesh, rank

    def __getattr__(self, name: str) -> Any:
        if name == "__ray_call__":
            name = WorkerActor._ray_call.__name__
        if name.startswith("__"):
            raise AttributeError(name)
        mesh = self._mesh[self._rank]
        mesh.all(name)  # raises for a method that the worker lacks
        return SimpleNamespace(
            remote=lambda *args, **kwargs: Ref(_call(mesh, name, _argument, args, kwargs), 0)
        )

    def __deepcopy__(self, memo: object) -> WorkerHandle:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (pickle.dumps(self._mesh), self._mesh.name, self._rank)


class _OutOfReach:
    """verl gives each rollout server, a Ray actor, its workers' handles. The server only counts them."""

    def __init__(self, worker: str) -> None:
        self._worker = worker

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__ray_call__":
            raise AttributeError(name)
        raise shoal.Error(f"{self._worker} runs on Shoal, so only its driver and other workers can call it.")


def _received(mesh: bytes, name: str, rank: int) -> WorkerHandle | _OutOfReach:
    try:
        return WorkerHandle(pickle.loads(mesh), rank)
    except shoal.Error:
        return _OutOfReach(f"{name}[{rank}]")


def mesh_of(handles: Sequence[WorkerHandle]) -> shoal.Mesh[Any] | None:
    """None if they are of several."""
    whole, ranks = handles[0]._mesh, [handle._rank for handle in handles]
    if any(handle._mesh is not whole for handle in handles):
        return None
    return whole if ranks == list(range(len(whole))) else whole[ranks]


def call_all(mesh: shoal.Mesh[Any], method: str, args: Any, kwargs: dict[str, Any]) -> list[Ref]:
    """As in verl, the arguments are dealt out if each is a list with an item for every rank."""
    is_dealt = all(isinstance(value, list) and len(value) == len(mesh) for value in (*args, *kwargs.values()))
    call = _call(mesh, method, _by_rank if is_dealt else _argument, args, kwargs)
    return [Ref(call, rank) for rank in range(len(mesh))]


def is_alive(mesh: shoal.Mesh[Any]) -> bool:
    try:
        return all(worker.phase not in ("dead", "stopped") for worker in mesh.status())
    except shoal.Error:
        return False


def _call(
    mesh: shoal.Mesh[Any], method: str, send: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]
) -> Call:
    return Call(mesh.all(method)(*map(send, args), **{key: send(value) for key, value in kwargs.items()}))


def _argument(value: Any) -> Any:
    return outgoing(ray.get(value) if type(value) is ray.ObjectRef else value)


def _by_rank(values: list[Any]) -> Any:
    """Ranks that get the same object share one copy of it."""
    distinct = {id(value): value for value in values}
    if len(distinct) == 1:
        return _argument(values[0])
    sent = {key: _argument(value) for key, value in distinct.items()}
    return shoal.each([sent[id(value)] for value in values])
