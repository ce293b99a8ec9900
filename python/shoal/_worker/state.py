"""What the rest of Shoal may know about the worker that it runs in."""

import sys
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from shoal._core import WorkItem
from shoal._errors import Error, Incomplete

# The constructor's call carries an ActorSpec under this name, which no parameter can have.
ACTOR_SPEC = "<class>"
# The method whose call removes a guest. As a push, it would wait for every actor's open calls.
STOP_GUEST = "<stop>"
SHUTDOWN_HOOK = "__shoal_shutdown__"
HALF_WRITTEN = "the last push into this worker failed, so its weights may be half written. Push again."
NOT_CAUGHT_UP = "this worker was restarted, and no push has brought its weights up to date yet"


class ActorSpec(NamedTuple):
    source: str | bytes  # an import string, or the pickled class
    mesh: str
    shape: dict[str, int]


class Interrupted(BaseException):
    """Raised in a method that has outlasted a stop, so that the actor's shutdown hook can run."""


# A plain method's padding, which threads that it starts see too, and an async method's.
padding = 0
padding_of_task: ContextVar[int] = ContextVar("padding")

enclosing_span: ContextVar[int] = ContextVar("span", default=0)
enclosing_block: ContextVar[object] = ContextVar("reading", default=None)  # see readers.py
in_push: ContextVar[bool] = ContextVar("push", default=False)  # in a push's hook

# The work item of a weight push that is running, and how it runs an async hook on the actor's loop.
work: WorkItem | None = None
run_to_end: Callable[[Coroutine[Any, Any, object]], object]

# Run as the worker begins to stop, so that no task or thread is left waiting for a push.
on_stopping: dict[str, Callable[[], object]] = {}


class Restarted(NamedTuple):
    """Stands for the weights that this worker got from a channel before it was restarted."""

    channel: str


class HostedActor:
    """An actor in this worker: its own, or a guest from a mesh that was spawned inside this one."""

    def __init__(self, guest: int) -> None:
        self.guest = guest
        self.actor: object = None
        self.is_built = False
        self.failure: BaseException | None = None  # of a guest's constructor
        self.place: dict[str, Any] | None = None  # mesh, rank and so on
        self.early_requests: list[Any] = []  # that came before its constructor
        self.on_stop: dict[object, Callable[[], object]] = {}
        # Why each is unusable. Methods are refused while there are any.
        self.unusable_weights: dict[str | Restarted, str] = {}
        self.versions: dict[str, int] = {}  # of its weights, by channel
        self.version = 0  # from whichever of those pushed last
        self.has_read_version = False
        self.digests: dict[str, int] = {}  # of weights as they were pushed, if a peer may come to copy them
        # The `after` that is owed for each `before` that has run. It stays paused until it is mended.
        self.paused: dict[bytes, Callable[[int], object] | None] = {}

    @property
    def has_hook(self) -> bool:
        return hasattr(type(self.actor), SHUTDOWN_HOOK)

    def refuse_call(self) -> NoReturn:
        raise Incomplete(next(iter(self.unusable_weights.values())))

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """So that `context()` describes this actor, there and in the tasks that it starts."""
        global _acting
        before, _acting = _acting, self
        token = acting_in_task.set(self)
        try:
            return function(*args)
        finally:
            acting_in_task.reset(token)
            _acting = before

    def run_hook(self) -> bool:
        """False if it raised."""
        try:
            if self.has_hook and isinstance(outcome := getattr(self.actor, SHUTDOWN_HOOK)(), Coroutine):
                run_to_end(outcome)  # noqa: F821 - the server sets it
        except (SystemExit, Interrupted):
            raise
        except BaseException as error:  # awaiting a task that the stop has cancelled raises one too
            print_error(error)
            return not isinstance(error, Exception)
        return True


own = _acting = HostedActor(0)
acting_in_task: ContextVar[HostedActor] = ContextVar("hosted")
hosted_actors = {0: own}  # by guest


def acting() -> HostedActor:
    return acting_in_task.get(_acting)


def hosted_actor(guest: int) -> HostedActor:
    if (hosted := hosted_actors.get(guest)) is None:
        raise Error("this mesh, which lived inside another's workers, was stopped")
    if hosted.failure is not None:
        raise hosted.failure
    return hosted


def print_error(error: BaseException) -> None:
    from shoal._serde.failures import traceback_of

    print(traceback_of(error), file=sys.stderr)
