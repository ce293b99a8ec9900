"""Keeps a bound on staleness without dropping anything."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import shoal
from shoal.rollouts._deaths import tell_of_death

T = TypeVar("T")

_MOST_DEATHS = 3  # under one group; more means that the group itself kills its workers
_SECONDS_BETWEEN_CHECKS = 2.0


@dataclass(eq=False)
class _Group(Generic[T]):
    play: Callable[[], shoal.Future[T]]
    future: shoal.Future[T]
    due: int  # the last step that may train on it
    deaths: int = 0
    has_finished: bool = False


class Schedule(Generic[T]):
    """Says when groups may start, and which of them each step trains on.

    It holds back starts, takes the oldest groups that have finished, and waits for one that would otherwise
    pass the bound. So every group that starts is trained on, and long episodes as often as short ones.

    Args:
        groups: In a step.
        staleness: The most updates that a group's weights may lack when it is trained on.
        check: Called every two seconds while `take` waits. What it raises ends the wait.
    """

    __module__ = "shoal.rollouts"

    def __init__(self, groups: int, staleness: int = 0, *, check: Callable[[], object] | None = None) -> None:
        if groups < 1 or staleness < 0:
            raise ValueError(f"groups is at least 1 and staleness at least 0, not {groups} and {staleness}")
        self.replayed = 0  # groups that were started again, since their worker died
        self._groups, self._staleness, self._check = groups, staleness, check
        self._step = 0  # the one being filled
        self._unfilled = groups  # of its places
        self._open: list[_Group[T]] = []  # the oldest first

    @property
    def room(self) -> int:
        """How many groups may start now."""
        return max(0, self._unfilled + self._groups * self._staleness - len(self._open))

    @property
    def finished(self) -> int:
        """How many groups wait to be taken."""
        return sum(group.has_finished or _has_succeeded(group.future) for group in self._open)

    @property
    def running(self) -> int:
        """How many groups are started and not finished."""
        return len(self._open) - self.finished

    def start(self, play: Callable[[], shoal.Future[T]]) -> None:
        """`play` makes the call that plays a group. It is called now, and again if that worker dies."""
        self._open.append(_Group(play, play(), self._step + self._staleness))

    def take(self, count: int | None = None) -> list[T]:
        """Waits for a step's groups, and gives their results in the order of their starts.

        With a `count` it takes that many for the same step. To take more than `groups` in all, start as many
        beyond `room`. It raises what a group raised, and that group stays until `cancel`.
        """
        count = self._groups if count is None else count
        if not 0 <= count <= len(self._open):
            raise ValueError(f"take() cannot give {count} groups: {len(self._open)} are started")
        unfilled = max(0, self._unfilled - count)
        needs = self._overflow(unfilled)
        if (most := max(needs.values(), default=0)) > count:
            raise ValueError(
                f"{most - count} more groups were started than `room` allowed, and would grow too stale. "
                f"Start fewer, or take({most})."
            )
        self._wait_for(needs | {self._step + self._staleness: count})
        taken = list(itertools.islice((group for group in self._open if group.has_finished), count))
        gone = set(taken)
        self._open, self._unfilled = [group for group in self._open if group not in gone], unfilled
        return [group.future.result() for group in taken]

    def advance(self) -> None:
        """Call it when the step's weights have been pushed."""
        if (most := max(self._overflow(0).values(), default=0)) > 0:
            raise ValueError(f"{most} groups would grow too stale. Call take({most}) or cancel() first.")
        self._step, self._unfilled = self._step + 1, self._groups
        for group in self._open:
            if not group.has_finished and group.future.done() and _is_death(_error_of(group.future)):
                self._read(group)

    def cancel(self) -> int:
        """Abandons the groups that are started and not taken, and says how many."""
        abandoned, self._open, self._unfilled = self._open, [], self._groups
        for group in reversed(abandoned):  # or each that ends would make room for one that waits
            group.future.cancel(running=True)
        return len(abandoned)

    def _overflow(self, unfilled: int) -> dict[int, int]:
        """For each step, how many more groups are due by then than there are places."""
        dues = Counter(group.due for group in self._open)  # in rising order
        return {
            due: total - unfilled - self._groups * (due - self._step)
            for due, total in zip(dues, itertools.accumulate(dues.values()), strict=True)
        }

    def _wait_for(self, needs: dict[int, int]) -> None:
        """Until, for each step, that many of the groups that are due by then have finished."""
        while True:
            # All that are done, so that the oldest are taken and a dead worker's start again together.
            for group in self._open:
                if not group.has_finished and group.future.done():
                    self._read(group)
            finished = Counter(group.due for group in self._open if group.has_finished)
            missing = {
                step: need - sum(count for due, count in finished.items() if due <= step)
                for step, need in needs.items()
            }
            if max(missing.values()) <= 0:
                return
            running = {group.future: group for group in self._open if not group.has_finished}
            for future in self._completed(running):
                if not self._read(group := running[future]):
                    break
                for step in missing:
                    missing[step] -= group.due <= step
                if max(missing.values()) <= 0:
                    break

    def _completed(self, futures: Iterable[shoal.Future[T]]) -> Iterator[shoal.Future[T]]:
        """It ends early when it is time for a check."""
        with contextlib.suppress(shoal.WaitTimeout):
            yield from shoal.as_completed(futures, _SECONDS_BETWEEN_CHECKS if self._check else None)
            return
        if self._check:
            self._check()

    def _read(self, group: _Group[T]) -> bool:
        """Whether a group whose call is done has finished. If its worker died, it starts again."""
        if (error := _error_of(group.future)) is None:
            group.has_finished = True
            return True
        if not _is_death(error):
            raise error
        if not (isinstance(error, shoal.KeyMoved) and error.started is False):  # which had only waited
            if group.deaths == _MOST_DEATHS:
                error.add_note(
                    f"One group has lost its worker {_MOST_DEATHS + 1} times, so may be the cause."
                )
                raise error
            group.deaths += 1
            self.replayed += 1
            if isinstance(error, shoal.WorkerDied):
                tell_of_death(str(error), "Its groups are played again.")
        group.future = group.play()
        return False


def _error_of(future: shoal.Future[T]) -> Exception | None:
    try:
        future.result()
    except Exception as error:
        return error
    return None


def _has_succeeded(future: shoal.Future[T]) -> bool:
    return future.done() and _error_of(future) is None


def _is_death(error: Exception | None) -> bool:
    return isinstance(error, shoal.WorkerDied | shoal.KeyMoved)
