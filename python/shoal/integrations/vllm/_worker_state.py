"""Whether a worker's weights may be written, and whether they may be served."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from shoal import Error, weights

ASLEEP = 'its weights are asleep. First call wake_up(tags=["weights"]), or POST /wake_up?tags=weights.'


def sleeping(worker: Any) -> set[str]:
    """The tags of its unmapped memory. The worker itself says that it runs after any partial wake."""
    if not worker.model_config.enable_sleep_mode:
        return set()
    from vllm.device_allocator import get_mem_allocator_instance

    return {data.tag for data in get_mem_allocator_instance().pointer_to_data.values() if data.is_asleep}


def require_awake(worker: Any) -> None:
    if "weights" in sleeping(worker):
        raise Error(ASLEEP)


class _Refusal:
    """Takes the place of the runner's step, since a CUDA graph would skip a hook on the model."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step
        self.parts: set[str] = set()

    def __call__(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduled.total_num_scheduled_tokens:
            raise weights.Incomplete("the last push left this model half written; push again before sampling")
        return self.step(scheduled, *args, **kwargs)


def torn(worker: Any) -> set[str]:
    """The parameters and adapters that a push has left half written."""
    step = worker.model_runner.execute_model
    return step.parts if isinstance(step, _Refusal) else set()


def refuse_steps(worker: Any, parts: Iterable[str]) -> None:
    runner = worker.model_runner
    if not isinstance(runner.execute_model, _Refusal):
        runner.execute_model = _Refusal(runner.execute_model)
    runner.execute_model.parts.update(parts)


def allow_steps(worker: Any, parts: Iterable[str]) -> None:
    """Now that `parts` are whole. Raises if others are not."""
    refusal = worker.model_runner.execute_model
    if isinstance(refusal, _Refusal):
        refusal.parts.difference_update(parts)
        if refusal.parts:
            raise Error(
                f"an earlier push left '{min(refusal.parts)}' half written, and this one leaves it out. "
                "The engine serves nothing until a push has written it."
            )
        worker.model_runner.execute_model = refusal.step
