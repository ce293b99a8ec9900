"""How a push fails. The vLLM adapter knows these by this module's name, in a remote traceback."""

from shoal._errors import Error


class PeerFailed(Error):
    """Another end of the push failed, and has the cause."""


class Refused(PeerFailed):
    """That was before any end could write."""


class NotATensor(TypeError):
    """An entry of a state dict that cannot be sent. That matters only if a target wants it."""
