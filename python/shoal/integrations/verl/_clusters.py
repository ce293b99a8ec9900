"""The cluster that groups share, unless they are given one."""

from typing import Any

import ray

import shoal

_clusters: dict[bool, shoal.Cluster] = {}  # by whether it is on Ray


def own_cluster() -> shoal.Cluster:
    """Afterwards, it is on Ray if this process is connected to Ray."""
    if (is_connected := ray.is_initialized()) not in _clusters:
        cluster = shoal.start("ray" if is_connected else "auto")
        _clusters[ray.is_initialized()] = cluster
        if is_connected:
            _stop_before_ray()
    return _clusters[ray.is_initialized()]


def stop_cluster_on_ray() -> None:
    if cluster := _clusters.pop(True, None):
        cluster.stop(wait=False)


def _stop_before_ray() -> None:
    """`ray.shutdown()` ends Ray's workers, and the program may then connect to another cluster."""
    stock: Any = ray.shutdown

    def shutdown(*args: Any, **kwargs: Any) -> None:
        ray.shutdown = stock
        try:
            stop_cluster_on_ray()
        finally:
            stock(*args, **kwargs)

    ray.shutdown = shutdown
