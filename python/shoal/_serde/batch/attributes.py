"""The state that a container has beside its items."""

from typing import Any, TypeVar

T = TypeVar("T")


def attributes_of(instance: object) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def set_attributes(instance: T, attributes: dict[str, Any]) -> T:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def is_same(one: Any, other: Any) -> bool:
    """Whether either could stand for the other. In doubt, it could not."""
    try:
        return _is_same(one, other)
    except Exception:
        return False


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(item, other[key]) for key, item in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if not any("__eq__" in vars(base) for base in type(one).__mro__[:-1]):
        from ..pickling import dumps_in_band

        return dumps_in_band(one) == dumps_in_band(other)
    if hasattr(one, "shape"):
        return bool(one.shape == other.shape and (one == other).all())
    return bool(one == other)
