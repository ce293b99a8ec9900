"""The workers' side. vLLM adds this class to its worker's bases, and never calls a constructor of it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import traceback
from collections.abc import Callable, Generator
from typing import Any, cast

from shoal import Error, weights

from .._versions import require

Reply = tuple[str, Any]  # a traceback or nothing, and a value


def _answering(method: Callable[..., Any]) -> Callable[..., Reply]:
    """When one rank raises, vLLM leaves the others' replies queued, and takes them for the next call's."""

    @functools.wraps(method)
    def answer(*args: Any) -> Reply:
        try:
            return "", method(*args)
        except Exception:
            return traceback.format_exc(), None

    return answer


class WorkerExtension:
    """Its methods are for `Engines`. Descriptions travel as bytes, since vLLM's calls carry no classes."""

    _shoal_receiver: weights.Receiver | None = None

    @_answering
    def shoal_describe(self: Any) -> bytes:
        require("vllm", "0.29", "0.30")
        if quantization := self.model_config.quantization:
            raise Error(
                f"this model is quantized ({quantization}), so load_weights() cannot update it in place. "
                "Serve it unquantized."
            )
        self._shoal_receiver = self._shoal_receiver or weights.Receiver(device=self.device)
        return pickle.dumps(self._shoal_receiver.describe())

    @_answering
    def shoal_connect(self, descriptions: bytes) -> None:
        _receiver_of(self).connect(pickle.loads(descriptions))

    @_answering
    def shoal_receive(self: Any, timeout: float | None) -> None:
        receiver = _receiver_of(self)
        # Closing it tells the senders at once that the loader has failed.
        with contextlib.closing(
            cast("Generator[Any, None, None]", receiver.tensors(timeout=timeout))
        ) as pairs:
            # A push that fails before its first tensor has changed nothing.
            first = list(itertools.islice(pairs, 1))
            _refuse_steps(self.model_runner)
            self.get_model().load_weights(itertools.chain(first, pairs))
            if left := next(pairs, None):
                raise Error(f"the model's load_weights() returned before it had read '{left[0]}'")
        _allow_steps(self.model_runner)


def _receiver_of(worker: WorkerExtension) -> weights.Receiver:
    if worker._shoal_receiver is None:
        raise Error("this worker is not connected; call connect() first")
    return worker._shoal_receiver


class _Refusal:
    """Takes the place of the runner's step, since a CUDA graph would skip a hook on the model."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step

    def __call__(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduled.total_num_scheduled_tokens:
            raise weights.Incomplete("the last push left this model half written; push again before sampling")
        return self.step(scheduled, *args, **kwargs)


def _refuse_steps(runner: Any) -> None:
    if not isinstance(runner.execute_model, _Refusal):
        runner.execute_model = _Refusal(runner.execute_model)


def _allow_steps(runner: Any) -> None:
    runner.execute_model = runner.execute_model.step
