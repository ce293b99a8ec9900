"""The workers' methods that a trainer calls. They take and return only what JSON can hold."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from shoal import Error, weights

from . import _worker_state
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

    _shoal_engine: Any = None
    _shoal_is_held = False

    @_answering
    def shoal_describe(self: Any, connection: str, texts: list[str], options: dict[str, Any]) -> Any:
        """Replaces any other connection to the same weights: the model's, or one adapter's."""
        with _transfer_engine(self) as engine:
            senders = [weights.Description.from_text(text) for text in texts]
            target: Target
            if "config" in options:
                target = AdapterTarget(self, senders, **options)
            else:
                target = ModelTarget(self, senders, **options)
            for other in [key for key, old in engine.targets.items() if old.adapter == target.adapter]:
                engine.targets.pop(other).close()
            engine.targets[connection] = target
        return {
            "ends": {kind: end.describe().to_text() for kind, end in target.ends().items()},
            "whole_names": target.whole_names,
        }

    @_answering
    def shoal_connect(self: Any, connection: str, descriptions: dict[str, list[str]]) -> None:
        with _transfer_engine(self):
            self.init_weight_transfer_engine({"connection": connection, "descriptions": descriptions})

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
        _worker_state.refuse_steps(self, self._shoal_engine.targets[connection].writes)
        return _status(self, connection)

    @_answering
    def shoal_receive(self: Any, connection: str, timeout: float | None) -> Any:
        _worker_state.require_awake(self)
        with _transfer_engine(self):
            self.start_weight_update()
            self.update_weights({"connection": connection, "timeout": timeout})
            self.finish_weight_update()
        return _status(self, connection)


def _status(worker: Any, connection: str) -> dict[str, Any]:
    target = worker._shoal_engine and worker._shoal_engine.targets.get(connection)
    return {
        "pushes": target and target.pushes,
        "version": target and target.version,
        "bytes_moved": target and target.bytes_moved,
        "sleeping": sorted(_worker_state.sleeping(worker)),
        "is_torn": _worker_state.is_torn(worker),
        "is_held": worker._shoal_is_held,
    }


@contextlib.contextmanager
def _transfer_engine(worker: Any) -> Iterator[Any]:
    """A worker that was started with only the extension has Shoal's backend for the time of a call."""
    if not hasattr(worker, "finish_weight_update"):
        raise Error("Shoal needs vLLM 0.29 or later, whose workers can reload weights")
    from vllm.config import set_current_vllm_config

    from ._transfer_engine import TransferEngine

    configured = worker.weight_transfer_engine
    if isinstance(configured, TransferEngine):
        worker._shoal_engine = configured
    elif worker._shoal_engine is None:
        worker._shoal_engine = TransferEngine(None, worker.vllm_config, worker.device, worker.get_model())
    worker.weight_transfer_engine = worker._shoal_engine
    try:
        with set_current_vllm_config(worker.vllm_config):  # which loaders read
            yield worker._shoal_engine
    finally:
        worker.weight_transfer_engine = configured
