"""The trainer's side, which does not need vLLM."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shoal import Error, weights

_TIMEOUT = 600.0


class Engines:
    """vLLM engines that were started with Shoal's extension, and that get each push together.

    Args:
        calls: For each engine, its `collective_rpc`, or a function that passes a method's name and `args=`
            to that and waits for the result. They are called from other threads.
    """

    __module__ = "shoal.integrations.vllm"

    def __init__(self, *calls: Callable[..., Any]) -> None:
        if not calls or not all(map(callable, calls)):
            raise TypeError("Engines takes one function for each engine, such as llm.collective_rpc")
        self._calls = calls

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
        return descriptions

    def push(self, sender: weights.Sender, *, timeout: float | None = _TIMEOUT) -> weights.Report:
        """Returns once every worker has loaded the weights. Other ranks call their own `send` meanwhile.

        Args:
            timeout: Seconds that any end waits for the others without progress.
        """
        loads = self._start("shoal_receive", timeout)
        try:
            report = sender.send(timeout=timeout)
        except TimeoutError:
            _values([load for load in loads if load.done()])  # the others may never answer
            raise
        except Exception as error:
            # This also waits, since an engine's client cannot be shared with a call that is still out.
            try:
                _values(loads)
            except Error as theirs:
                error.add_note(str(theirs))
            raise
        _values(loads)
        return report

    def _start(self, method: str, *args: Any) -> list[Future[Any]]:
        threads = ThreadPoolExecutor(len(self._calls), "shoal-vllm")
        futures = [threads.submit(call, method, args=args) for call in self._calls]
        threads.shutdown(wait=False)
        return futures


def _values(futures: list[Future[Any]]) -> list[Any]:
    values, failures = [], []
    for engine, future in enumerate(futures):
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
