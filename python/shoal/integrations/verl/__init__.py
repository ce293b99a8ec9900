"""verl's workers on Shoal's meshes, and its weights on Shoal's channel. docs/verl.md describes both."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .._versions import require

__all__ = ["ShoalCheckpointEngine", "ShoalWorkerGroup"]


def _require_verl() -> None:
    require("verl", "0.9.1", "0.11")


if TYPE_CHECKING:
    from ._engine import ShoalCheckpointEngine
    from ._group import ShoalWorkerGroup
else:
    _HOMES = {"ShoalCheckpointEngine": "._engine", "ShoalWorkerGroup": "._group"}

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require_verl()
        return getattr(import_module(_HOMES[name], __name__), name)
