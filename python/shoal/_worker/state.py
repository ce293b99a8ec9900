"""What the rest of Shoal may know about the worker that it runs in."""

from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._core import Turn

# The constructor's call carries the class under this name, which no parameter can have.
CLASS_ARGUMENT = "<class>"


class Interrupted(BaseException):
    """Raised in a method that has outlasted a stop, so that the actor's shutdown hook can run."""


# Mesh, rank and so on. None in a process that is not a worker.
place: dict[str, Any] | None = None

# A plain method's padding, which threads that it starts see too, and an async method's.
padding = 0
padding_of_task: ContextVar[int] = ContextVar("padding")

# The turn of a weight push that is running, and how it runs an async hook on the actor's loop.
turn: Turn | None = None
run_to_end: Callable[[Coroutine[Any, Any, object]], object]


class Restarted(NamedTuple):
    """Stands for the weights that this worker got from a channel before it was restarted."""

    channel: str


# Why each is unusable. Methods are refused while there are any.
unusable_weights: dict[str | Restarted, str] = {}
