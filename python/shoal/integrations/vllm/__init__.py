"""Weights from a trainer into vLLM's workers. See docs/vllm.md."""

from ._channel_target import ChannelTarget
from ._connection import Connection, connect
from ._engines import Engines
from ._extension import WorkerExtension

EXTENSION = f"{__name__}.WorkerExtension"
"""For vLLM's `worker_extension_cls`."""

__all__ = ["EXTENSION", "ChannelTarget", "Connection", "Engines", "WorkerExtension", "connect"]
