"""How a push fails."""

from .._errors import Error


class Incomplete(Error):
    """The last push into these weights failed part way. They stay unusable until a push completes."""

    __module__ = "shoal.weights"


class PeerFailed(Error):
    """Another end of the push failed, and has the cause."""


class Refused(PeerFailed):
    """That was before any end could write."""
