"""Shoal: meshes of actors for RL post-training.

One rule runs through the API: the first parentheses take Shoal's options, and the second take your
arguments, untouched.

    with shoal.start() as cluster:
        trainer = cluster.spawn(Trainer, {"dp": 2, "tp": 2})("gpt2")
        losses = trainer.all(Trainer.step)(shoal.rows(batch, "dp"), lr=1e-6).result()
"""

from typing import TYPE_CHECKING

__all__ = [
    "Cancelled",
    "Cluster",
    "Context",
    "Environment",
    "Error",
    "Future",
    "HostLost",
    "Layout",
    "Mesh",
    "PerRank",
    "PlacementError",
    "RemoteError",
    "Shape",
    "Stream",
    "Terminated",
    "TorchGroup",
    "Unreachable",
    "WaitTimeout",
    "WorkerDied",
    "WorkerStatus",
    "after",
    "as_completed",
    "context",
    "each",
    "find",
    "register_batch",
    "rows",
    "span",
    "start",
    "torch_group",
    "uninterrupted",
    "weights",
    "whole",
]

if TYPE_CHECKING:
    from . import weights
    from ._batch.hooks import register_batch
    from ._batch.structure import PerRank
    from ._cluster import Cluster, start
    from ._context import Context, context
    from ._environments.spec import Environment
    from ._errors import (
        Cancelled,
        Error,
        HostLost,
        PlacementError,
        RemoteError,
        Terminated,
        Unreachable,
        WaitTimeout,
        WorkerDied,
    )
    from ._future import Future, Stream, as_completed
    from ._layout import Layout
    from ._markers import after, each, rows, whole
    from ._mesh import Mesh, find
    from ._shapes import Shape
    from ._spans import span
    from ._status import WorkerStatus
    from ._termination import uninterrupted
    from ._torch_group.forming import TorchGroup, torch_group
    from ._version import __version__ as __version__
else:
    # Names load on first use, so that a worker starts without the modules that only callers need.
    _HOMES = {
        "._batch.hooks": ["register_batch"],
        "._batch.structure": ["PerRank"],
        "._cluster": ["Cluster", "start"],
        "._context": ["Context", "context"],
        "._environments.spec": ["Environment"],
        "._errors": [
            "Cancelled",
            "Error",
            "HostLost",
            "PlacementError",
            "RemoteError",
            "Terminated",
            "Unreachable",
            "WaitTimeout",
            "WorkerDied",
        ],
        "._future": ["Future", "Stream", "as_completed"],
        "._layout": ["Layout"],
        "._shapes": ["Shape"],
        "._markers": ["after", "each", "rows", "whole"],
        "._mesh": ["Mesh", "find"],
        "._spans": ["span"],
        "._status": ["WorkerStatus"],
        "._termination": ["uninterrupted"],
        "._torch_group.forming": ["TorchGroup", "torch_group"],
        "._version": ["__version__"],
    }

    def __getattr__(name):
        from importlib import import_module

        if name == "weights":
            return import_module(".weights", __name__)
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(home, __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")

    def __dir__():
        return __all__
