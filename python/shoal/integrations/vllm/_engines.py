"""Pushes from a program's own Sender."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from shoal import weights

from ._clients import Engine
from ._engine_group import TIMEOUT, EngineGroup, ends_in


class Engines:
    """vLLM engines that get each push together, from a Sender whose tensors are named as in the checkpoint.

    Args:
        calls: Each is an engine, as for `connect`, or an `LLM`'s `collective_rpc`.
    """

    __module__ = "shoal.integrations.vllm"

    def __init__(self, *calls: Engine) -> None:
        if not calls:
            raise TypeError("Engines takes at least one engine, such as llm.collective_rpc")
        self._group = EngineGroup(calls)

    def connect(
        self, sender: weights.Sender, others: Iterable[weights.Description] = ()
    ) -> list[weights.Description]:
        """Connects `sender` and every worker. Returns what the trainer's other ranks are to connect with.

        Args:
            others: The descriptions of those ranks' Senders.
        """
        senders = [sender.describe(), *others]
        offers = self._group.describe(senders, is_own_sender=True)
        descriptions = [*senders, *ends_in(offers, "sliced"), *ends_in(offers, "whole")]
        sender.connect(descriptions)
        self._group.connect({"sliced": descriptions, "whole": descriptions})
        return descriptions

    def push(self, sender: weights.Sender, *, timeout: float | None = TIMEOUT) -> weights.Report:
        """Returns once every worker has loaded the weights. Other ranks call their own `send` meanwhile.

        Args:
            timeout: Seconds that any end waits for the others without progress.
        """

        def send(give_up_if: Callable[[], bool]) -> weights.Report:
            return sender.send(timeout=timeout, give_up_if=give_up_if)

        self._group.check(timeout)
        return self._group.push(send, timeout)[0]
