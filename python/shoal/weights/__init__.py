"""Weights from one set of processes into another, each side in its own layout, written in place."""

from .._errors import Incomplete
from ._channel import Channel, connect
from ._description import Description
from ._end import Report
from ._receiver import Receiver
from ._sender import Sender
from ._shards import Shard, Weights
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
