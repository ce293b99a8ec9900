"""Lets a job span hosts under a Ray head that was started on 0.0.0.0, as OpenRLHF's README has it.

Ray publishes that address, so other nodes reach neither the head's actors nor its object store. Here those
actors get a real address, and values travel inside calls and replies. Any other cluster is left alone.
"""

from __future__ import annotations

import functools
import shlex
import sys
import types
from typing import Any

import ray
from openrlhf.trainer.ray import launcher
from ray.runtime_env import RuntimeEnv

from . import _addressed

_MOST_INLINE_BYTES = str(480 << 20)  # a message of Ray's takes 512 MiB
_INLINE = dict.fromkeys(
    ["RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"], _MOST_INLINE_BYTES
)
_StockGroup: Any = launcher.RayActorGroup


def install() -> None:
    stock = ray.actor.ActorClass._remote

    @functools.wraps(stock)
    def create(actor_class: Any, *args: Any, **options: Any) -> Any:
        """Actors that the driver's actors make inherit this."""
        if ray.is_initialized() and (peer := _peer()):
            own = {**ray.get_runtime_context().runtime_env, **(options.get("runtime_env") or {})}
            command = f"{shlex.join([sys.executable, '-m', _addressed.__name__, peer])} "
            changes = {
                "py_executable": command + (own.get("py_executable") or shlex.quote(sys.executable)),
                "env_vars": _INLINE | own.get("env_vars", {}),
            }
            options["runtime_env"] = RuntimeEnv(**{**(options.get("runtime_env") or {}), **changes})
        return stock(actor_class, *args, **options)

    ray.actor.ActorClass._remote = create  # type: ignore[method-assign]
    launcher.RayActorGroup = RayActorGroup


class RayActorGroup(_StockGroup):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._passes_values = bool(_peer())

    def async_run_method_batch(self, *args: Any, **kwargs: Any) -> Any:
        """It runs in the trainer's process, and puts each actor's chunk into the object store."""
        if self._passes_values and launcher.ray is ray:
            launcher.ray = types.SimpleNamespace(**vars(ray) | {"put": lambda chunk: chunk})
        return super().async_run_method_batch(*args, **kwargs)


def _peer() -> str | None:
    """A node's real address, if another node has the wildcard."""
    addresses = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    return min(addresses - {_addressed.WILDCARD}, default=None) if _addressed.WILDCARD in addresses else None
