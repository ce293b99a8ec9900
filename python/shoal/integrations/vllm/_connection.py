"""Pushes from all ranks of a trainer."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from shoal import Error, weights

from . import _checkpoint
from ._clients import Engine
from ._engine_group import TIMEOUT, EngineGroup, NotConnected, ends_in
from ._held import Held, Read
from ._http import root_of
from ._ranks import Ranks


def connect(
    model: torch.nn.Module | Read,
    *engines: Engine,
    adapter: str | None = None,
    group: dist.ProcessGroup | None = None,
) -> Connection:
    """Connects a model to vLLM engines, and moves nothing yet. Raises `shoal.Error` if they do not fit.

    Args:
        model: From transformers or PEFT. If FSDP2 has sharded it, all its ranks call this, and `push`.
            Or a function as for `weights.Sender`, whose tensors are named as in the checkpoint.
        engines: Each a `vllm.LLM` or a server's URL. Every engine that any rank gives gets the pushes.
        adapter: For a PEFT model, the name under which the engines serve its LoRA adapter.
        group: The ranks that call together. By default all if the model is sharded, or else only this one.
    """
    return Connection(model, engines, adapter, group)


class Connection:
    """Made by `connect`."""

    __module__ = "shoal.integrations.vllm"

    def __init__(
        self,
        model: torch.nn.Module | Read,
        engines: tuple[Engine, ...],
        adapter: str | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"connect() takes the model first, not a {type(model).__name__}")
        if isinstance(model, torch.nn.Module):
            model = _checkpoint.unwrapped(model)
            if group is None and any(map(_checkpoint.is_sharded, _checkpoint.tensors_of(model).values())):
                group = dist.group.WORLD
        self._ranks = Ranks(group)
        own = _own_engines(engines, self._ranks)

        def prepare() -> None:
            read, self._options = _source(model, adapter)
            self._held = Held(read)
            self._engines = EngineGroup(own)

        self._ranks.on_each(prepare)
        self._senders: list[weights.Sender] = []
        self._version = self._tried = 0  # some engines may have a version whose push failed
        self._is_closed = False
        with self._holding_weights():
            self._connect()

    def push(self, *, version: int | None = None, timeout: float | None = TIMEOUT) -> weights.Report:
        """Returns once every engine serves the model's present weights.

        Args:
            version: From 1, and higher than the last; by default by 1. vLLM reports it as its weight version.
            timeout: Seconds that any end waits for the others without progress.
        """
        if self._is_closed:
            raise Error("this connection is closed")
        if version is not None and version < 1:
            raise ValueError(f"versions start at 1, not {version}. For a step from 0, give step + 1.")
        if version is not None and version <= self._version:
            raise ValueError(f"versions must rise, but {version} follows {self._version}")
        began, version = time.monotonic(), version or self._tried + 1
        with self._holding_weights():
            self._check(timeout)
            send = functools.partial(self._send, version, timeout)
            self._tried = max(self._tried, version)
            by_rank = self._ranks.on_each(lambda: self._engines.push(send, timeout))
        self._version = version
        transports = {name: why for report, _ in by_rank for name, why in report.transports.items()}
        return weights.Report(version, sum(size for _, size in by_rank), time.monotonic() - began, transports)

    def close(self) -> None:
        """Frees its memory and ports. The engines keep the weights that they have."""
        self._is_closed = True
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _holding_weights(self) -> Iterator[None]:
        """Only for the time of a call, so that the trainer can free them."""
        try:
            self._ranks.on_each(self._held.take)
            yield
        except BaseException:
            self._disconnect()  # the next push starts afresh
            raise
        finally:
            self._held.release()

    def _disconnect(self) -> None:
        while self._senders:
            self._senders.pop().close()

    def _add_sender(self, names: set[str] | None = None) -> weights.Description:
        self._senders.append(weights.Sender(functools.partial(self._held.only, names)))
        with self._held.passes(1):
            return self._senders[-1].describe()

    def _connect(self) -> None:
        """Slices go through one sender. What some worker needs whole goes through a second."""
        self._disconnect()
        senders = self._ranks.on_each(self._add_sender)
        by_rank = self._ranks.on_each(lambda: self._engines.describe(senders, **self._options))
        offers = [offer for some in by_rank for offer in some]
        ends = {}
        if sliced := ends_in(offers, "sliced"):
            ends["sliced"] = senders + sliced
        if whole := ends_in(offers, "whole"):
            if sliced:
                names = {name for offer in offers for name in offer["whole_names"]}
                senders = self._ranks.on_each(lambda: self._add_sender(names))
            ends["whole"] = senders + whole

        def connect() -> None:
            for sender, descriptions in zip(self._senders, ends.values(), strict=True):
                sender.connect(descriptions)
            self._engines.connect(ends)

        self._ranks.on_each(connect)

    def _check(self, timeout: float | None) -> None:
        """Connects again where that is needed."""

        def is_connected() -> bool:
            with contextlib.suppress(NotConnected):
                self._engines.check(timeout)
                return bool(self._senders)
            return False

        if not all(self._ranks.on_each(is_connected)):
            self._connect()
            self._ranks.on_each(lambda: self._engines.check(timeout))

    def _send(self, version: int, timeout: float | None, give_up_if: Callable[[], bool]) -> weights.Report:
        with self._held.passes(len(self._senders)):
            try:
                # Only the rank that calls an engine learns that its workers will not come.
                with self._ranks.watching() as has_failed:
                    reports = [
                        one.send(
                            version=version, timeout=timeout, give_up_if=lambda: give_up_if() or has_failed()
                        )
                        for one in self._senders
                    ]
            except BaseException:
                self._disconnect()  # at once, since a worker may be waiting for the second sender
                raise
        return reports[0]


def _own_engines(engines: Sequence[Engine], ranks: Ranks) -> list[Engine]:
    """A server that several ranks name is left to the first of them."""
    by_rank = ranks.on_each(lambda: [root_of(one) if isinstance(one, str) else None for one in engines])
    if not any(by_rank):
        raise TypeError("connect() takes at least one engine: a vllm.LLM or a server's URL")
    taken = {url for urls in by_rank[: ranks.own] for url in urls}
    urls = [url for url in dict.fromkeys(by_rank[ranks.own]) if url and url not in taken]
    return [*(engine for engine in engines if not isinstance(engine, str)), *urls]


def _source(model: Any, adapter: str | None) -> tuple[Read, dict[str, Any]]:
    """What gives this rank's tensors, and what the workers need to know of them."""
    _checkpoint.check_adapter_name(model, adapter)
    if adapter is None:
        read = _checkpoint.Checkpoint(model) if isinstance(model, torch.nn.Module) else model
        return read, {"is_own_sender": False}
    options = {"name": adapter, "config": _checkpoint.adapter_config(model)}
    return functools.partial(_checkpoint.adapter_tensors, model), options
