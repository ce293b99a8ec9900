"""CUDA graphs of the decode step, which otherwise spends its time launching kernels."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_EAGER_CALLS = 2  # of a shape before it is captured, as a capture costs a few calls


def rounded_up(size: int, least: int) -> int:
    """To a power of two or halfway to the next, so that few shapes need a graph."""
    step = max(least, 1 << max(0, size.bit_length() - 2))
    return -(-size // step) * step


class Graphs:
    """Calls `step`, which must be safe to repeat. A result lasts until the next call.

    Graphs read the weights where they are, so they follow pushes.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step = step
        self._captured: dict[torch.Size, tuple[Any, Tensor]] = {}
        self._outputs: dict[int, Tensor] = {}  # by rows, so that graphs of all widths share their logits
        self._calls: Counter[torch.Size] = Counter()
        self._pool: Any = None
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._can_capture = True

    def __call__(self, inputs: Tensor) -> Tensor:
        shape = inputs.shape
        self._calls[shape] += 1
        if self._can_capture and shape not in self._captured and self._calls[shape] > _EAGER_CALLS:
            self._capture(inputs.clone())
        if shape not in self._captured:
            return self._step(inputs)
        graph, fixed = self._captured[shape]
        fixed.copy_(inputs)
        graph.replay()
        return self._outputs[len(inputs)]

    def clear(self) -> None:
        """For when a tensor that `step` uses has moved."""
        self._captured.clear()
        self._outputs.clear()
        self._calls.clear()
        self._pool = None  # it ends with its last graph

    def _capture(self, inputs: Tensor) -> None:
        example = self._rehearse(inputs)
        if example is None:
            self._can_capture = False
            return
        outputs = self._outputs.setdefault(len(inputs), torch.empty_like(example))
        graph = torch.cuda.CUDAGraph()
        # Other threads may use the device meanwhile, as NCCL's watchdog does.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs.copy_(self._step(inputs))
        self._pool = graph.pool()
        self._captured[inputs.shape] = graph, inputs

    def _rehearse(self, inputs: Tensor) -> Tensor | None:
        """Warms the stream up. None if the model waits for the device, as some experts and ropes do."""
        torch.cuda.synchronize()
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                return self._step(inputs)
        except RuntimeError:  # any other fault comes again in the eager call
            return None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
