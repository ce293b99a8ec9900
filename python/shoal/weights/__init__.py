"""Weights from one set of processes into another, each side in its own layout, written in place."""

from shoal._errors import Incomplete

from ._endpoint.channel import Channel, connect
from ._endpoint.end import Report
from ._endpoint.receiver import Receiver
from ._endpoint.sender import Sender
from ._plan.description import Description
from ._plan.shards import Shard, Weights
from ._sharing import share

__all__ = [
    "Channel",
    "Description",
    "Incomplete",
    "Receiver",
    "Report",
    "Sender",
    "Shard",
    "Weights",
    "connect",
    "share",
]
