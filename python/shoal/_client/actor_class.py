"""What a caller knows of a mesh's class: enough to turn `Trainer.step` into a name, and to catch a typo."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any


class ActorClass:
    """Sent with a mesh's handle. The class is only unpickled to look up a function, which the sender of the
    call has imported anyway."""

    def __init__(self, name: str, source: str | bytes, attributes: frozenset[str] | None) -> None:
        self.name = name
        self.source = source  # an import string, or the pickled class
        self._attributes = attributes  # None if they cannot be listed
        self._class: Any = None

    @classmethod
    def of(cls, actor: Callable[..., Any] | str) -> ActorClass:
        from shoal._serde import importable
        from shoal._serde.pickling import dumps_in_band

        importable.note_spawn()
        if isinstance(actor, str):
            module, _, name = actor.partition(":")
            if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
                raise ValueError(f"a class is named as 'package.module:Class', not {actor!r}")
            return cls(name.rpartition(".")[2], actor, None)
        if not callable(actor):
            raise TypeError(
                f"spawn() takes a class or 'package.module:Class', not an instance of {type(actor).__name__}"
            )
        name = getattr(actor, "__name__", type(actor).__name__)
        try:
            pickled = dumps_in_band(actor)
        except Exception as error:
            raise TypeError(
                f"class {name} cannot be sent, or something that its methods refer to: {error}"
            ) from error
        listable = isinstance(actor, type) and not hasattr(actor, "__getattr__")
        known = cls(name, pickled, frozenset(dir(actor)) if listable else None)
        known._class = actor
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClass, (self.name, self.source, self._attributes)

    def method_name(self, method: object) -> str:
        if isinstance(method, str):
            if self._attributes is not None and method not in self._attributes:
                raise AttributeError(self._no_such_method(method))
            return method
        if name := self.name_of(method):
            return name
        name = getattr(method, "__name__", "")
        if not callable(method) or not name.isidentifier():
            raise TypeError(f"a method is given as {self.name}.method or by its name, not as {method!r}")
        # With no class to look in, the name is all there is to go by.
        if isinstance(self._load(), type):
            raise AttributeError(f"{getattr(method, '__qualname__', name)} is not a method of {self.name}")
        return name

    def name_of(self, method: object) -> str | None:
        """The name under which the class, or one of its bases, has this function."""
        function = getattr(method, "__func__", method)  # a class method comes bound
        for inner in ("_partialmethod", "__partialmethod__"):  # each look-up of one makes a new function
            function = getattr(function, inner, function)
        bases = getattr(self._load(), "__mro__", ())
        scope, _, name = str(getattr(function, "__qualname__", "")).rpartition(".")
        owner = scope.rpartition(".")[2]
        # By identity, since a decorator without functools.wraps hides the name.
        found: list[str] = [
            key
            for base in bases
            for key, attribute in vars(base).items()
            if attribute is function
            or (isinstance(attribute, staticmethod | classmethod) and attribute.__func__ is function)
        ]
        if found:
            return name if name in found else found[0]
        # A copy of the method will do, as after a notebook's cell is run again.
        return name if any(base.__name__ == owner and name in vars(base) for base in bases) else None

    def parameter_name(self, method: str, position: int) -> str | None:
        import inspect

        try:
            attribute = inspect.getattr_static(self._class, method)
            code = inspect.unwrap(attribute).__code__
        except AttributeError:
            return None
        names: tuple[str, ...] = code.co_varnames[
            0 if isinstance(attribute, staticmethod) else 1 : code.co_argcount
        ]
        return names[position] if position < len(names) else None

    def _load(self) -> Any:
        if self._class is None and isinstance(self.source, bytes):
            self._class = pickle.loads(self.source)
        elif self._class is None and isinstance(self.source, str):
            module, _, name = self.source.partition(":")
            self._class = getattr(sys.modules.get(module), name, None)  # never imported here
        return self._class

    def _no_such_method(self, method: str) -> str:
        import difflib

        close = difflib.get_close_matches(method, self._attributes or (), n=1)
        return f"{self.name} has no method {method!r}" + (f". Did you mean {close[0]!r}?" if close else "")
