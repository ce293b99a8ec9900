"""The actor that holds a verl Worker, and how values pass in and out of it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ._refs import Ref, extend_ray_get


class WorkerActor:
    def __init__(self, membership: object, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        extend_ray_get()  # for DataProtoFuture.get()
        self._shoal_worker = cls(*args, **kwargs)

    def _ray_call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _apply(functools.partial(function, self._shoal_worker), args, kwargs)


def actor_class_of(cls: type) -> type[WorkerActor]:
    """It has the Worker's name and methods, so that Shoal's errors and reports name those."""
    roles = {"": cls, **getattr(cls, "raw_cls_dict", {})}
    methods = {
        method_of(role, name): _forwarder(role, name, inspect.iscoroutinefunction(method))
        for role, of_role in roles.items()
        for name, method in inspect.getmembers(of_role, inspect.isroutine)
        if not name.startswith("__")
    }
    # verl's class for colocated roles has one name for all jobs, and each role's methods behind a prefix.
    suffix = "_execute_func_rank_zero"
    colocated = [name.removesuffix(suffix) for name in dir(cls) if name.endswith(suffix)]
    return type("+".join(colocated) or cls.__name__, (WorkerActor,), methods)


def method_of(role: str, name: str) -> str:
    """`role` is a part of a fused worker, or empty."""
    return f"{role}__{name}" if role else name


def outgoing(value: Any) -> Any:
    """A DataProto pickles itself through torch.save, which copies its tensors three times at each end."""
    stock: Any = getattr(sys.modules.get("verl.protocol"), "DataProto", ())  # verl takes seconds to import
    if isinstance(value, stock) and type(value).__getstate__ is stock.__getstate__:
        return _Fields(value)
    return value


class _Fields:
    def __init__(self, proto: Any) -> None:
        self._proto = proto

    def __reduce__(self) -> tuple[Any, ...]:
        proto = self._proto
        return _proto_of, (type(proto), proto.batch, proto.non_tensor_batch, proto.meta_info)


def _proto_of(cls: Any, batch: Any, non_tensor_batch: Any, meta_info: Any) -> Any:
    proto = cls.__new__(cls)
    proto.batch, proto.non_tensor_batch, proto.meta_info = batch, non_tensor_batch, meta_info
    return proto


def _forwarder(role: str, name: str, is_async: bool) -> Callable[..., Any]:
    def forward(self: WorkerActor, /, *args: Any, **kwargs: Any) -> Any:
        return outgoing(_run(self, role, name, args, kwargs))

    async def forward_async(self: WorkerActor, /, *args: Any, **kwargs: Any) -> Any:
        return outgoing(await _run(self, role, name, args, kwargs))

    return forward_async if is_async else forward


def _run(actor: WorkerActor, role: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    worker = actor._shoal_worker
    return _apply(getattr(worker.fused_worker_dict[role] if role else worker, name), args, kwargs)


def _apply(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*map(_resolved, args), **{key: _resolved(value) for key, value in kwargs.items()})


def _resolved(value: Any) -> Any:
    """As in Ray, a reference that is itself an argument arrives as its value."""
    return value.result() if type(value) is Ref else value
