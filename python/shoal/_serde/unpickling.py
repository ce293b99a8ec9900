"""Functions that Shoal's pickles name. They are kept apart so that reading one imports next to nothing."""

import copyreg
import functools
import marshal
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

# Classes that travel by value and that this process has already, by id, since a metaclass may define ==.
known_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def identity(value: T) -> T:
    return value


class Whole:
    """What `shoal.whole` returns. Shoal's pickles hold only the value."""

    __slots__ = ("value",)
    is_in_use: ClassVar[bool] = False  # until then, no result need be searched for one

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if type(value) is Whole else value
        Whole.is_in_use = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Whole, (self.value,)

    def __repr__(self) -> str:
        return f"shoal.whole({self.value!r})"


# Lets a reader learn which values were marked, and says what stands in their place.
on_whole: ContextVar[Callable[[Any], Any]] = ContextVar("on_whole", default=identity)


def unmarked(value: Any) -> Any:
    return on_whole.get()(value)


def code_of(python: str, name: str, code: bytes) -> object:
    """Another version's bytecode would crash this one."""
    if python != sys.implementation.cache_tag:
        from shoal._errors import Error

        raise Error(
            f"{name} was sent by value from {python}, and this process is {sys.implementation.cache_tag}. "
            "Between Python versions, give a class by name, as 'package.module:Class', and keep functions in "
            "modules that both can import."
        )
    return marshal.loads(code)


def fill_class_once(kind: type, fill_and_state: tuple[Callable[[type, Any], object], Any]) -> None:
    """Left alone, cloudpickle would replace a class's methods and attributes each time one of its instances
    arrived, even in the process that defined it."""
    if id(kind) not in known_classes:
        fill, state = fill_and_state
        fill(kind, state)
        known_classes[id(kind)] = kind


def cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def tensor_of_class(kind: Any, bare: object, requires_grad: bool) -> Any:
    """Skips __new__, whose parameters a subclass may have changed."""
    return kind._make_subclass(kind, bare, requires_grad)


def set_attributes(tensor: object, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def set_array_state(array: Any, states: tuple[Any, dict[str, Any]]) -> None:
    array.__setstate__(states[0])
    set_attributes(array, states[1])


def has_stock_pickling(error: BaseException) -> bool:
    kind = type(error)
    stock = kind.__reduce__ is BaseException.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
    return stock and kind not in copyreg.dispatch_table


def bare_exception(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """Skips __init__, whose parameters are often not the exception's `args`."""
    error = kind.__new__(kind, *args)
    object.__setattr__(error, "args", args)
    vars(error).update(attributes)
    return error
