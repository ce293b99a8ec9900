"""The containers of a batch: how each is opened, and made again around other children."""

import contextlib
import sys
from collections import UserDict, defaultdict
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from .._arrays import is_tensor
from .columns import is_column
from .hooks import hooks_for

Children = dict[Any, Any]

# Keys of children that have no name of the user's.
UNPACKED = "<unpacked>"
ROW_COUNT = "<batch size>"

DEEPEST = 64
TOO_DEEP = f"its dicts, tuples and dataclasses are nested over {DEEPEST} deep, or one holds itself"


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
    if isinstance(value, tuple) and hasattr(kind, "n_fields"):  # such as what torch.topk() returns
        return Branch(partial(_make_struct_sequence, kind), dict(enumerate(value)))
    if isinstance(value, defaultdict):
        return Branch(partial(value.__class__, value.default_factory), dict(value))
    if isinstance(value, dict | UserDict):
        return Branch(partial(_make_mapping, kind), dict(value))
    if tensordict := sys.modules.get("tensordict"):
        if isinstance(value, tensordict.NonTensorData):
            return None
        if isinstance(value, tensordict.NonTensorStack):
            return Branch(partial(_make_stack, tuple(value.batch_size[1:])), {UNPACKED: value.tolist()})
        if isinstance(value, tensordict.TensorDictBase):
            return _open_tensordict(tensordict, value)
        if tensordict.is_tensorclass(kind):
            return Branch(
                partial(_make_registered, kind.from_tensordict),
                {UNPACKED: value.to_tensordict(retain_none=False)},
            )
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, Enum):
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


def _make_struct_sequence(kind: Any, children: Children) -> Any:
    return kind(children.values())


def _make_mapping(kind: Any, children: Children) -> Any:
    with contextlib.suppress(TypeError):
        if len(mapping := kind(children)) >= len(children):
            return mapping
    raise TypeError(f"a {kind.__name__} cannot be made from a dict of its items; see shoal.register_batch()")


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
    # These would pass for columns when it is made again.
    shared = [key for key, child in children.items() if isinstance(child, Opaque) and is_column(child.value)]
    options = {"device": value.device} | ({"names": list(value.names)} if any(value.names) else {})
    return Branch(partial(_make_tensordict, tuple(value.batch_size[1:]), options, shared), children)


def _make_tensordict(
    inner_size: tuple[int, ...], options: dict[str, Any], shared: list[str], children: Children
) -> Any:
    import tensordict

    size = (len(children.pop(ROW_COUNT)), *inner_size) if ROW_COUNT in children else ()
    for key, child in children.items():
        if isinstance(child, list) and key not in shared:
            children[key] = _stack(tensordict, child, size)
        elif key in shared or not (is_tensor(child) or tensordict.is_tensor_collection(child)):
            children[key] = tensordict.NonTensorData(child, batch_size=size)
    return tensordict.TensorDict(children, batch_size=size, **options)


def _make_stack(inner_size: tuple[int, ...], children: Children) -> Any:
    import tensordict

    return _stack(tensordict, children[UNPACKED], (len(children[UNPACKED]), *inner_size))


def _stack(tensordict: Any, items: Any, size: tuple[int, ...]) -> Any:
    if not size:
        return tensordict.NonTensorData(items)
    if not items and len(size) > 1:  # an empty stack has one axis
        return tensordict.NonTensorData(None, batch_size=size)
    return tensordict.NonTensorStack(*(_stack(tensordict, item, size[1:]) for item in items))
