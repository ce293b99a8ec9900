"""Shoal's own exceptions. A method's exception is raised as itself, with notes."""

from collections.abc import Callable


class Error(Exception):
    """The base of all that Shoal raises, other than ValueError and the like for a bad argument."""

    __module__ = "shoal"


class WaitTimeout(Error, TimeoutError):
    """A wait ran out of time. The call goes on, and the text is the doctor's report on it."""

    __module__ = "shoal"
    _elaborate: Callable[[], str] | None = None

    def __str__(self) -> str:
        if elaborate := vars(self).pop("_elaborate", None):
            self.args = (elaborate(),)
        return super().__str__()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)


class PlacementError(Error):
    """A mesh asks for more than there is."""

    __module__ = "shoal"


class Terminated(SystemExit):
    """Raised once in the driver's main thread at SIGTERM. Meshes still take calls for the grace period."""

    __module__ = "shoal"

    def __str__(self) -> str:
        return "the driver got SIGTERM"


class Cancelled(Error):
    """The call, or one that fed it, was cancelled before it started."""

    __module__ = "shoal"


class RemoteError(Error):
    """Stands in for a worker's exception that can't or mustn't be raised here."""

    __module__ = "shoal"
    rank: int
    type_name: str


class WorkerDied(Error):
    """A worker's process ended, and nobody had asked it to."""

    __module__ = "shoal"
    rank: int
    signal: int | None
    exit_code: int | None


class HostLost(WorkerDied):
    """A host ended or was cut off. `rank` is -1 unless a worker of the call was there."""

    __module__ = "shoal"
    rank = -1
    signal = exit_code = None


class Unreachable(Error):
    """One host cannot connect to another, or is refused."""

    __module__ = "shoal"


class Incomplete(Error):
    """The last push into these weights failed part way. They stay unusable until a push completes."""

    __module__ = "shoal.weights"

    def __reduce__(self) -> tuple[object, ...]:
        # Where shoal.weights has not been imported, cloudpickle would send a copy of the class.
        return _incomplete, self.args, vars(self)


def _incomplete(*args: object) -> Incomplete:
    return Incomplete(*args)
