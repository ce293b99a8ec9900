"""Weights from a trainer into vLLM's workers. See docs/vllm.md."""

from ._engines import Engines
from ._extension import WorkerExtension

EXTENSION = f"{__name__}.WorkerExtension"
"""For vLLM's `worker_extension_cls`."""

__all__ = ["EXTENSION", "Engines", "WorkerExtension"]
