"""The containers of a batch: how each is opened, and made again around other children."""

import sys
from collections import UserDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .hooks import hooks_for

Children = dict[Any, Any]

# Keys of children that have no name of the user's.
UNPACKED = "<unpacked>"
ROW_COUNT = "<batch size>"


class Branch(NamedTuple):
    make: Callable[[Children], Any]
    children: Children


class Opaque(NamedTuple):
    """A value that is not a column, whatever its type."""

    value: Any


def open_branch(value: Any) -> Branch | None:
    kind = type(value)
    if kind is dict:
        return Branch(dict, value)
    if hooks := hooks_for(kind):
        unpack, pack = hooks
        return Branch(partial(_make_registered, pack), {UNPACKED: unpack(value)})
    if kind is tuple:
        return Branch(_make_tuple, dict(enumerate(value)))
    if isinstance(value, tuple) and hasattr(kind, "_fields") and kind is not Opaque:
        return Branch(partial(_make_named_tuple, kind), dict(zip(kind._fields, value, strict=True)))
    if isinstance(value, defaultdict):
        return Branch(partial(kind, value.default_factory), dict(value))
    if isinstance(value, dict | UserDict):
        return Branch(kind, dict(value))
    if tensordict := sys.modules.get("tensordict"):
        if isinstance(value, tensordict.TensorDictBase):
            return _open_tensordict(tensordict, value)
        if tensordict.is_tensorclass(kind):
            return Branch(
                partial(_make_registered, kind.from_tensordict),
                {UNPACKED: value.to_tensordict(retain_none=False)},
            )
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses

        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        attributes = {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
        return Branch(partial(_make_dataclass, kind), attributes)
    return None


def _make_registered(pack: Callable[[Any], Any], children: Children) -> Any:
    return pack(children[UNPACKED])


def _make_tuple(children: Children) -> tuple[Any, ...]:
    return tuple(children.values())


def _make_named_tuple(kind: Any, children: Children) -> Any:
    return kind._make(children.values())


def _make_dataclass(kind: type, children: Children) -> Any:
    # As pickle does it: __post_init__ has had its say.
    instance: Any = object.__new__(kind)
    for name, child in children.items():
        object.__setattr__(instance, name, child)
    return instance


def _open_tensordict(tensordict: Any, value: Any) -> Branch:
    children: Children = {ROW_COUNT: [None] * len(value)} if value.batch_size else {}
    for key, child in value.items():
        if isinstance(child, tensordict.NonTensorStack):
            children[key] = child.tolist()
        elif isinstance(child, tensordict.NonTensorData):
            children[key] = Opaque(child.data)
        else:
            children[key] = child
    shared = [key for key, child in children.items() if isinstance(child, Opaque)]
    return Branch(partial(_make_tensordict, tuple(value.batch_size[1:]), value.device, shared), children)


def _make_tensordict(inner_size: tuple[int, ...], device: Any, shared: list[str], children: Children) -> Any:
    import tensordict

    size = (len(children.pop(ROW_COUNT)), *inner_size) if ROW_COUNT in children else ()
    for key, child in children.items():
        if isinstance(child, list) and key not in shared:
            children[key] = _stack(tensordict, child, size)
        elif key in shared or isinstance(child, tuple):
            children[key] = tensordict.NonTensorData(child, batch_size=size)
    return tensordict.TensorDict(children, batch_size=size, device=device)


def _stack(tensordict: Any, items: Any, size: tuple[int, ...]) -> Any:
    if not size:
        return tensordict.NonTensorData(items)
    if not items:  # a stack cannot be empty
        return tensordict.NonTensorData(None, batch_size=size)
    return tensordict.NonTensorStack(*(_stack(tensordict, item, size[1:]) for item in items))
