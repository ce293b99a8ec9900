"""Whether a worker's weights may be written, and whether they may be served."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal import Error, weights

ASLEEP = 'its weights are asleep. First call wake_up(tags=["weights"]), or POST /wake_up?tags=weights.'
TORN = "the last push left this model half written; push again before sampling"


@dataclass(frozen=True)
class Writes:
    """What a push changes in one worker. Several tensors may share a parameter, as q, k and v do."""

    parameters: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """Those that each pushed tensor goes into, by its name."""
    covered: frozenset[str] = frozenset()
    """The parameters of which it is known to write every element."""

    def mends(self, tensor: str, parameters: frozenset[str]) -> bool:
        """An earlier sender may have had another name for the same elements."""
        return tensor in self.parameters or (bool(parameters) and parameters <= self.covered)


def configured(worker: Any) -> Any:
    """A block in which loaders can read the worker's configuration."""
    from vllm.config import set_current_vllm_config

    return set_current_vllm_config(worker.vllm_config)


def sleeping(worker: Any) -> set[str]:
    """The tags of its unmapped memory. The worker itself says that it runs after any partial wake."""
    if not worker.model_config.enable_sleep_mode:
        return set()
    from vllm import device_allocator

    # Releases up to 0.23 keep no such record, so there the framework alone sees to waking it.
    get_allocator = getattr(device_allocator, "get_mem_allocator_instance", None)
    allocations = get_allocator().pointer_to_data.values() if get_allocator else ()
    return {data.tag for data in allocations if getattr(data, "is_asleep", False)}


def require_awake(worker: Any) -> None:
    if "weights" in sleeping(worker):
        raise Error(ASLEEP)


class _Refusal:
    """Takes the place of the runner's step, since a CUDA graph would skip a hook on the model."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step
        self.torn: dict[str, frozenset[str]] = {}  # as in `Writes.parameters`

    def __call__(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        # Replicas that share experts run dummy steps to agree on a pause, and those answer nobody.
        if scheduled.total_num_scheduled_tokens and not kwargs.get("dummy_run"):
            raise weights.Incomplete(TORN)
        return self.step(scheduled, *args, **kwargs)


def is_torn(worker: Any) -> bool:
    return isinstance(worker.model_runner.execute_model, _Refusal)


def refuse_steps(worker: Any, writes: Writes) -> None:
    runner = worker.model_runner
    if not is_torn(worker):
        runner.execute_model = _Refusal(runner.execute_model)
    runner.execute_model.torn.update(writes.parameters)


def allow_steps(worker: Any, writes: Writes) -> None:
    """Now that `writes` are complete. Raises if earlier ones are not."""
    if is_torn(worker):
        refusal = worker.model_runner.execute_model
        refusal.torn = {name: into for name, into in refusal.torn.items() if not writes.mends(name, into)}
        if refusal.torn:
            raise Error(
                f"an earlier push left '{min(refusal.torn)}' half written, and this one leaves it out. "
                "The engine serves nothing until a push has written it."
            )
        worker.model_runner.execute_model = refusal.step
