"""The workers' methods that a trainer calls. They take and return only what JSON can hold."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch

from shoal import Error, weights

from . import _layers, _worker_state
from ._targets import AdapterTarget, ModelTarget, Target


def _answering(method: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """When one rank raises, vLLM leaves the others' replies queued, and takes them for the next call's."""

    @functools.wraps(method)
    def answer(*args: Any) -> dict[str, Any]:
        try:
            return {"value": method(*args)}
        except Exception as error:
            return {"failure": str(error) if type(error) is Error else traceback.format_exc()}

    return answer


class WorkerExtension:
    """Its methods are for Shoal's own use. vLLM adds it to its worker's bases, and calls no constructor."""

    _shoal_is_held = False
    _shoal_model_target: Callable[..., Target] = ModelTarget  # a framework may have a loader of its own

    @functools.cached_property
    def _shoal_targets(self) -> dict[str, Target]:
        """By connection."""
        return {}

    @_answering
    def shoal_describe(self: Any, connection: str, texts: list[str], options: dict[str, Any]) -> Any:
        """Replaces any other connection to the same weights: the model's, or one adapter's."""
        _layers.require_reload()
        senders = [weights.Description.from_text(text) for text in texts]
        with _worker_state.configured(self):
            make = AdapterTarget if "config" in options else self._shoal_model_target
            target = make(self, senders, **options)
        for other in [key for key, old in self._shoal_targets.items() if old.adapter == target.adapter]:
            self._shoal_targets.pop(other).close()
        self._shoal_targets[connection] = target
        return {
            "ends": {kind: end.describe().to_text() for kind, end in target.ends().items()},
            "whole_names": target.whole_names,
        }

    @_answering
    def shoal_connect(self: Any, connection: str, descriptions: dict[str, list[str]]) -> None:
        for kind, end in _target(self, connection).ends().items():
            end.connect(map(weights.Description.from_text, descriptions[kind]))

    @_answering
    def shoal_status(self: Any, connection: str) -> Any:
        return _status(self, connection)

    @_answering
    def shoal_can_push(self) -> bool:
        """A server that has loaded Shoal's plugin answers this itself."""
        return False

    @_answering
    def shoal_hold(self, is_held: bool) -> None:
        """Notes that a push has paused the server, and not its owner, so that a later push may resume it."""
        self._shoal_is_held = is_held

    @_answering
    def shoal_mark_torn(self: Any, connection: str) -> Any:
        _worker_state.refuse_steps(self, _target(self, connection).writes)
        return _status(self, connection)

    @_answering
    def shoal_receive(self: Any, connection: str, timeout: float | None) -> Any:
        _worker_state.require_awake(self)
        with _worker_state.configured(self):
            _target(self, connection).receive(timeout)
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        if hasattr(
            self.model_runner, "reset_lora_state"
        ):  # as after vLLM's own updates, in releases that have it
            self.model_runner.reset_lora_state()
        return _status(self, connection)


def _status(worker: Any, connection: str) -> dict[str, Any]:
    target = worker._shoal_targets.get(connection)
    return {
        "pushes": target and target.pushes,
        "version": target and target.version,
        "bytes_moved": target and target.bytes_moved,
        "sleeping": sorted(_worker_state.sleeping(worker)),
        "is_torn": _worker_state.is_torn(worker),
        "is_held": worker._shoal_is_held,
    }


def _target(worker: WorkerExtension, connection: str) -> Target:
    if connection not in worker._shoal_targets:
        raise Error("this worker is not connected; call connect() first")
    return worker._shoal_targets[connection]
