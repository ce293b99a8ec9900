"""Weights from one set of processes into another, each side in its own layout, written in place."""

from typing import TYPE_CHECKING

from shoal._errors import Incomplete

from ._endpoint.end import Report
from ._endpoint.receiver import Receiver
from ._endpoint.sender import Sender
from ._plan.description import Description
from ._plan.shards import Shard, Weights, local_shards
from ._sharing import share
from ._versions import Reading, reading, version

__all__ = [
    "Channel",
    "Description",
    "Incomplete",
    "Reading",
    "Receiver",
    "Report",
    "Sender",
    "Shard",
    "Weights",
    "connect",
    "connect_async",
    "local_shards",
    "reading",
    "share",
    "version",
]

if TYPE_CHECKING:
    from ._endpoint.channel import Channel
    from ._endpoint.connecting import connect, connect_async
else:

    def __getattr__(name):
        """These need all that makes calls, which a worker that only sends or receives does not."""
        if name not in ("Channel", "connect", "connect_async"):
            raise AttributeError(f"module 'shoal.weights' has no attribute {name!r}")
        from ._endpoint import connecting

        return getattr(connecting, name)

    def __dir__():
        return __all__
