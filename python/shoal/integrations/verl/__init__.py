"""verl's workers on Shoal's meshes, and its weights pushed into vLLM. docs/verl.md describes both."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["ShoalCheckpointEngine", "ShoalWorkerGroup"]

if TYPE_CHECKING:
    from ._engine import ShoalCheckpointEngine
    from ._group import ShoalWorkerGroup
else:
    _HOMES = {"ShoalCheckpointEngine": "._engine", "ShoalWorkerGroup": "._group"}

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)
