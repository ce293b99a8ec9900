"""What the rest of Shoal may know about the worker that it runs in."""

from contextvars import ContextVar
from typing import Any

# The constructor's call carries the class under this name, which no parameter can have.
CLASS_ARGUMENT = "<class>"


class Interrupted(BaseException):
    """Raised in a method that has outlasted a stop, so that the actor's shutdown hook can run."""


# Mesh, rank and so on. None in a process that is not a worker.
place: dict[str, Any] | None = None

# A plain method's padding, which threads that it starts see too, and an async method's.
padding = 0
padding_of_task: ContextVar[int] = ContextVar("padding")

# Weights that a push began to write and did not finish. Methods are refused while there are any.
torn_weights: set[str] = set()
