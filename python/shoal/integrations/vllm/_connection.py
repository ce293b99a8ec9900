"""Pushes from a Hugging Face model, whole or sharded."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from shoal import Error, weights

from . import _checkpoint
from ._clients import Engine, Status
from ._engine_group import TIMEOUT, EngineGroup, NotConnected
from ._ranks import Ranks

T = TypeVar("T")


def connect(
    model: torch.nn.Module,
    *engines: Engine,
    adapter: str | None = None,
    group: dist.ProcessGroup | None = None,
) -> Connection:
    """Connects a model to vLLM engines, and moves nothing yet. Raises `shoal.Error` if they do not fit.

    Args:
        model: From transformers or PEFT. If FSDP2 has sharded it, all its ranks call this, and `push`.
        engines: Each a `vllm.LLM` or a server's URL. Only the first rank's are used.
        adapter: For a PEFT model, the name under which the engines serve its LoRA adapter.
        group: The ranks that call together. By default all if the model is sharded, or else only this one.
    """
    return Connection(model, engines, adapter, group)


class Connection:
    """Made by `connect`."""

    __module__ = "shoal.integrations.vllm"

    def __init__(
        self,
        model: torch.nn.Module,
        engines: tuple[Engine, ...],
        adapter: str | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"connect() takes the model first, not a {type(model).__name__}")
        model = _checkpoint.unwrapped(model)
        if group is None and any(map(_checkpoint.is_sharded, _checkpoint.tensors_of(model).values())):
            group = dist.group.WORLD
        self._ranks = Ranks(group)
        self._read, self._options = _source(model, adapter)
        self._engines: EngineGroup
        self._ranks.on_first(lambda: setattr(self, "_engines", EngineGroup(engines)))
        self._senders: list[weights.Sender] = []
        self._held: weights.Weights = {}  # only during a call, so that the trainer can free its weights
        self._version = self._tried = 0  # some engines may have a version whose push failed
        self._is_closed = False
        self._with_weights(self._connect)

    def push(self, *, version: int | None = None, timeout: float | None = TIMEOUT) -> weights.Report:
        """Returns once every engine serves the model's present weights.

        Args:
            version: Higher than the last; by default by 1. vLLM reports it as its weight version.
            timeout: Seconds that any end waits for the others without progress.
        """
        if self._is_closed:
            raise Error("this connection is closed")
        if version is not None and version <= self._version:
            raise ValueError(f"versions must rise, but {version} follows {self._version}")
        return self._with_weights(functools.partial(self._push, version or self._tried + 1, timeout))

    def close(self) -> None:
        """Frees its memory and ports. The engines keep the weights that they have."""
        self._is_closed = True
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _with_weights(self, task: Callable[[], T]) -> T:
        try:
            self._ranks.on_each(lambda: setattr(self, "_held", self._read()))
            return task()
        except BaseException:
            self._disconnect()  # the next push starts afresh
            raise
        finally:
            self._held = {}

    def _disconnect(self) -> None:
        while self._senders:
            self._senders.pop().close()

    def _add_sender(self, names: set[str] | None = None) -> weights.Description:
        def held() -> weights.Weights:
            return {name: one for name, one in self._held.items() if names is None or name in names}

        self._senders.append(weights.Sender(held))
        return self._senders[-1].describe()

    def _connect(self) -> None:
        """Slices go through one sender. What some worker needs whole goes through a second."""
        self._disconnect()
        ranks = self._ranks
        senders = ranks.on_each(self._add_sender)
        receivers = ranks.on_first(lambda: self._engines.describe(senders, **self._options))
        ends = {}
        if receivers.ends["sliced"]:
            ends["sliced"] = senders + receivers.ends["sliced"]
        if receivers.ends["whole"]:
            if ends:
                senders = ranks.on_each(lambda: self._add_sender(receivers.whole_names))
            ends["whole"] = senders + receivers.ends["whole"]

        def connect() -> None:
            for sender, descriptions in zip(self._senders, ends.values(), strict=True):
                sender.connect(descriptions)
            if ranks.is_first:
                self._engines.connect(ends)

        ranks.on_each(connect)

    def _push(self, version: int, timeout: float | None) -> weights.Report:
        began, ranks = time.monotonic(), self._ranks

        def check() -> list[Status] | None:
            try:
                return self._engines.check(timeout)
            except NotConnected:
                return None

        statuses = ranks.on_first(check)
        if statuses is None or not self._senders:
            self._connect()
            statuses = ranks.on_first(lambda: self._engines.check(timeout))

        def send(give_up_if: Callable[[], bool] | None = None) -> weights.Report:
            try:
                for sender in self._senders:
                    report = sender.send(version=version, timeout=timeout, give_up_if=give_up_if)
            except BaseException:
                self._disconnect()  # at once, since a worker may be waiting for the second sender
                raise
            return report

        self._tried = max(self._tried, version)
        outcomes = ranks.on_each(
            lambda: self._engines.push(statuses, send, timeout) if ranks.is_first else (send(), 0)
        )
        self._version, (report, received) = version, outcomes[0]
        return dataclasses.replace(report, bytes_moved=received, seconds=time.monotonic() - began)


def _source(model: Any, adapter: str | None) -> tuple[Callable[[], weights.Weights], dict[str, Any]]:
    """What gives this rank's tensors, and what the workers need to know of them."""
    has_adapter = bool(getattr(model, "peft_config", None))
    if has_adapter and not adapter:
        raise ValueError(
            "this model has a PEFT adapter, which is pushed alone: give adapter='NAME', and ask for that "
            "name in each request"
        )
    if adapter is None:
        return _checkpoint.Checkpoint(model), {"is_own_sender": False}
    if not has_adapter:
        raise ValueError(f"adapter={adapter!r} needs a PEFT model, but this is a {type(model).__name__}")
    options = {"name": adapter, "config": _checkpoint.adapter_config(model)}
    return functools.partial(_checkpoint.adapter_tensors, model), options
