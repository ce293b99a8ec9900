"""A trainer's ranks, which take each step together and fail together."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from shoal import Error

T = TypeVar("T")


class _GaveUp(Error):
    """Another rank has the cause."""


class Ranks:
    """Without a group, this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.own = 0 if group is None else group.rank()
        self._steps = 0
        self._name = self.on_each(secrets.token_hex)[0]

    def on_each(self, task: Callable[[], T]) -> list[T]:
        """Every rank's result. If any fails, all raise the same cause."""
        if self._group is None:
            return [task()]
        self._steps += 1
        failure = value = None
        try:
            value = task()
        except Exception as error:
            failure = error
        # The error itself may not pickle.
        is_consequence = isinstance(failure, _GaveUp) or type(failure).__module__ == "shoal.weights._errors"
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

    @contextlib.contextmanager
    def watching(self) -> Iterator[Callable[[], bool]]:
        """Within a task, gives a function that says whether this block has raised on another rank."""
        if self._group is None:
            yield lambda: False
            return
        store, key = self._group.get_group_store(), f"shoal-failed/{self._name}/{self._steps}"
        is_seen = False

        def has_failed() -> bool:
            nonlocal is_seen
            with contextlib.suppress(RuntimeError):  # the store's rank has died, which the push will say
                is_seen = store.check([key])
            return is_seen

        try:
            yield has_failed
        except BaseException as error:
            if is_seen and isinstance(error, Error):
                raise _GaveUp(str(error)) from error
            with contextlib.suppress(RuntimeError):
                store.set(key, "")
            raise
