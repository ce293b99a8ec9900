"""A trainer's ranks, which take each step together and fail together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shoal import Error

T = TypeVar("T")


class Ranks:
    """Without a group, this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.own = 0 if group is None else group.rank()

    def on_each(self, task: Callable[[], T]) -> list[T]:
        """Every rank's result. If any fails, all raise the same cause."""
        if self._group is None:
            return [task()]
        failure = value = None
        try:
            value = task()
        except Exception as error:
            failure = error
        # The error itself may not pickle.
        is_consequence = type(failure).__module__ == "shoal.weights._errors"
        outcomes: list[Any] = [None] * self._group.size()
        try:
            dist.all_gather_object(outcomes, (value, failure and (is_consequence, str(failure))), self._group)
        except RuntimeError as error:  # a rank has died, which the push has said better
            raise (failure or error) from None
        failed = [(told[0], rank, told[1]) for rank, (_, told) in enumerate(outcomes) if told]
        if failed:
            _, rank, text = min(failed)
            if failure and rank == self.own:
                raise failure
            raise Error(f"on the trainer's rank {rank}: {text}")
        return [value for value, _ in outcomes]
