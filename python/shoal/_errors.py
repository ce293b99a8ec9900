"""Shoal's own exceptions. A method's exception is raised as itself, with notes."""

from collections.abc import Callable


class Error(Exception):
    """The base of all that Shoal raises, other than ValueError and the like for a bad argument."""

    started: bool | None = None
    """Of a call that failed with this: False if no worker began it, so that it is safe to make again."""


class WaitTimeout(Error, TimeoutError):
    """A wait ran out of time. The call goes on, and the text is the doctor's report on it."""

    _elaborate: Callable[[], str] | None = None

    def __str__(self) -> str:
        if elaborate := vars(self).pop("_elaborate", None):
            self.args = (elaborate(),)
        return super().__str__()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)


class PlacementError(Error):
    """A mesh asks for more than there is."""


class Terminated(SystemExit):
    """Raised once in the driver's main thread at SIGTERM. Meshes still take calls for the grace period."""

    def __str__(self) -> str:
        return "the driver got SIGTERM"


class Cancelled(Error):
    """The call, or one that fed it, was cancelled."""


class DeadlineExceeded(Error, TimeoutError):
    """A pool's call ran past its deadline, and was ended."""


class KeyMoved(Error):
    """The member that had this key is gone, and its state with it. Calling again binds the key anew."""


class QueueClosed(Error):
    """A put came after the queue was closed."""


class RemoteError(Error):
    """Stands in for a worker's exception that can't or mustn't be raised here."""

    rank: int
    type_name: str


class WorkerDied(Error):
    """A worker's process ended, and nobody had asked it to."""

    rank: int
    signal: int | None
    exit_code: int | None


class HostLost(WorkerDied):
    """A host ended or was cut off. `rank` is -1 unless a worker of the call was there."""

    rank = -1
    signal = exit_code = None


class WorkerOverran(DeadlineExceeded, WorkerDied):
    """To end a pool's call at its deadline took killing its member."""


class Unreachable(Error):
    """One host cannot connect to another, or is refused."""


class Incomplete(Error):
    """The last push into these weights failed part way. They stay unusable until a push completes."""

    def __reduce__(self) -> tuple[object, ...]:
        # Where shoal.weights has not been imported, cloudpickle would send a copy of the class.
        return _incomplete, self.args, vars(self)


def _incomplete(*args: object) -> Incomplete:
    return Incomplete(*args)


# Tracebacks and pickles name them as users do.
for _kind in Error, Terminated, HostLost, WorkerOverran, *Error.__subclasses__():
    _kind.__module__ = "shoal.weights" if _kind is Incomplete else "shoal"
