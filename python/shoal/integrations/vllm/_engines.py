"""The trainer's side, which does not need vLLM."""

from __future__ import annotations

import dataclasses
import pickle
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

from shoal import Error, weights

_TIMEOUT = 600.0


class Engines:
    """vLLM engines that were started with Shoal's extension, and that get each push together.

    Args:
        calls: For each engine, its `collective_rpc`, or a function that passes a method's name and `args=`
            to that and waits for the result. They are called from other threads. With such a function,
            reset the engine's prefix cache after each push.
    """

    __module__ = "shoal.integrations.vllm"

    def __init__(self, *calls: Callable[..., Any]) -> None:
        if not calls or not all(map(callable, calls)):
            raise TypeError("Engines takes one function for each engine, such as llm.collective_rpc")
        self._calls = calls
        self._loads: list[Future[Any]] = []  # of the last push

    def connect(
        self, sender: weights.Sender, others: Iterable[weights.Description] = ()
    ) -> list[weights.Description]:
        """Connects `sender` and every worker. Returns what the trainer's other ranks are to connect with.

        Args:
            others: The descriptions of those ranks' Senders.
        """
        descriptions = [sender.describe(), *others]
        descriptions += map(pickle.loads, _values(self._start("shoal_describe")))
        sender.connect(descriptions)
        _values(self._start("shoal_connect", pickle.dumps(descriptions)))
        self._loads = []
        return descriptions

    def push(self, sender: weights.Sender, *, timeout: float | None = _TIMEOUT) -> weights.Report:
        """Returns once every worker has loaded the weights. Other ranks call their own `send` meanwhile.

        Args:
            timeout: Seconds that any end waits for the others without progress.
        """
        # Ends count their pushes, so workers that have missed one would never meet the sender again.
        if not all(load.done() and not load.exception() for load in self._loads):
            raise Error("a vLLM engine did not answer the last push, and may have missed it; call connect()")
        push = sender._next_round(timeout)
        loads = self._loads = self._start("shoal_receive", timeout)
        push = dataclasses.replace(push, is_given_up=lambda: any(load.done() for load in loads))
        try:
            report = sender._push(push, sender._weights)
        except TimeoutError:
            _values(loads, waits=False)  # the others may never answer
            raise
        except Exception as error:
            # An engine's client cannot be shared with a call that is still out.
            wait(loads, timeout)
            try:
                _values(loads, waits=False)
            except Error as theirs:
                if any(load.done() and load.exception() for load in loads):
                    raise theirs from error  # a call that raised is the cause
                error.add_note(str(theirs))
            raise
        _values(loads)
        for call in self._calls:  # what an `LLM` has cached was computed with the old weights
            if reset := getattr(getattr(call, "__self__", None), "reset_prefix_cache", None):
                reset()
        return report

    def _start(self, method: str, *args: Any) -> list[Future[Any]]:
        """Not in an executor, whose threads would keep the process from exiting while an engine hangs."""

        def run(call: Callable[..., Any], future: Future[Any]) -> None:
            try:
                future.set_result(call(method, args=args))
            except BaseException as error:
                future.set_exception(error)

        futures = [Future[Any]() for _ in self._calls]
        for pair in zip(self._calls, futures, strict=True):
            threading.Thread(target=run, args=pair, name="shoal-vllm", daemon=True).start()
        return futures


def _values(futures: list[Future[Any]], *, waits: bool = True) -> list[Any]:
    values, failures = [], []
    for engine, future in enumerate(futures):
        if not (waits or future.done()):
            continue
        if error := future.exception():
            hint = ""
            if "shoal_describe" in str(error):
                hint = '\nStart it with worker_extension_cls="shoal.integrations.vllm.WorkerExtension".'
            failures.append(f"vLLM engine {engine} failed: {error!r}{hint}")
            continue
        for rank, (failure, value) in enumerate(future.result()):
            values.append(value)
            if failure:
                failures.append(f"worker {rank} of vLLM engine {engine} failed:\n{failure}")
    if failures:
        # A worker that only saw another end fail is a consequence.
        raise Error(min(failures, key=lambda text: "shoal.weights._errors." in text))
    return values
