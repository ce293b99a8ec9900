"""Shoal: meshes of actors for RL post-training.

One rule runs through the API: the first parentheses take Shoal's options, and the second take your
arguments, untouched.

    with shoal.start() as cluster:
        trainer = cluster.spawn(Trainer, {"dp": 2, "tp": 2})("gpt2")
        losses = trainer.all(Trainer.step)(shoal.rows(batch, "dp"), lr=1e-6).result()
"""

from typing import TYPE_CHECKING

from ._errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    HostLost,
    KeyMoved,
    PlacementError,
    QueueClosed,
    RemoteError,
    Terminated,
    Unreachable,
    WaitTimeout,
    WorkerDied,
    WorkerOverran,
)

__all__ = [
    "Bottleneck",
    "Cancelled",
    "Cluster",
    "Context",
    "DeadlineExceeded",
    "Environment",
    "Error",
    "Future",
    "HostLost",
    "KeyMoved",
    "Layout",
    "Mesh",
    "PerRank",
    "PlacementError",
    "Pool",
    "Queue",
    "QueueClosed",
    "RemoteError",
    "Shape",
    "Stream",
    "Terminated",
    "TorchGroup",
    "Unreachable",
    "WaitTimeout",
    "WorkerDied",
    "WorkerOverran",
    "WorkerStatus",
    "after",
    "as_completed",
    "context",
    "each",
    "find",
    "log",
    "log_episode",
    "pack",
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
    from ._client.future import Future, Stream, as_completed
    from ._client.layout import Layout
    from ._client.markers import after, each, rows, whole
    from ._client.mesh import Mesh, find
    from ._client.pool import Pool
    from ._client.queue import Queue
    from ._client.sequence_packs import pack
    from ._cluster.cluster import Cluster, start
    from ._cluster.torch_group.forming import TorchGroup, torch_group
    from ._observe.monitor.bottleneck import Bottleneck
    from ._observe.records.status import WorkerStatus
    from ._serde.batch.hooks import register_batch
    from ._serde.batch.structure import PerRank
    from ._util.shapes import Shape
    from ._util.termination import uninterrupted
    from ._venvs.spec import Environment
    from ._version import __version__ as __version__
    from ._worker.context import Context, context
    from ._worker.learning import log, log_episode
    from ._worker.spans import span
else:
    # Names load on first use, so that a worker starts without the modules that only callers need.
    _HOMES = {
        "._client.future": ["Future", "Stream", "as_completed"],
        "._client.layout": ["Layout"],
        "._client.markers": ["after", "each", "rows", "whole"],
        "._client.mesh": ["Mesh", "find"],
        "._client.pool": ["Pool"],
        "._client.queue": ["Queue"],
        "._client.sequence_packs": ["pack"],
        "._cluster.cluster": ["Cluster", "start"],
        "._cluster.torch_group.forming": ["TorchGroup", "torch_group"],
        "._observe.monitor.bottleneck": ["Bottleneck"],
        "._observe.records.status": ["WorkerStatus"],
        "._serde.batch.hooks": ["register_batch"],
        "._serde.batch.structure": ["PerRank"],
        "._util.shapes": ["Shape"],
        "._util.termination": ["uninterrupted"],
        "._venvs.spec": ["Environment"],
        "._version": ["__version__"],
        "._worker.context": ["Context", "context"],
        "._worker.learning": ["log", "log_episode"],
        "._worker.spans": ["span"],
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
