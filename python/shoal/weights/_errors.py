"""How a push fails."""

from .._errors import Error


class PeerFailed(Error):
    """Another end of the push failed, and has the cause."""


class Refused(PeerFailed):
    """That was before any end could write."""
