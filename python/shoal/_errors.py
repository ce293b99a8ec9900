"""Shoal's own exceptions. A method's exception is raised as itself, with notes."""


class Error(Exception):
    """The base of all that Shoal raises, other than ValueError and the like for a bad argument."""

    __module__ = "shoal"


class WaitTimeout(Error, TimeoutError):
    """A wait ran out of time. The call goes on."""

    __module__ = "shoal"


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
