"""SkyRL's weight sync on Shoal. See docs/skyrl.md."""

from ._classes import with_shoal
from ._extension import InferenceWorker

__all__ = ["InferenceWorker", "with_shoal"]
