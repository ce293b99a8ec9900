"""Keeps a bound on staleness without dropping anything."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import shoal

T = TypeVar("T")

_MOST_DEATHS = 3  # under one group; more means that the group itself kills its workers


@dataclass(eq=False)
class _Group(Generic[T]):
    play: Callable[[], shoal.Future[T]]
    future: shoal.Future[T]
    due: int  # the last step that may train on it
    deaths: int = 0


class Schedule(Generic[T]):
    """Says when groups may start, and which of them each step trains on.

    It holds back starts, takes the oldest groups that have finished, and waits for one that would otherwise
    pass the bound. So every group that starts is trained on, and long episodes as often as short ones.

    Args:
        groups: In a step.
        staleness: The most updates that a group's weights may lack when it is trained on.
    """

    __module__ = "shoal.rollouts"

    def __init__(self, groups: int, staleness: int = 0) -> None:
        if groups < 1 or staleness < 0:
            raise ValueError(f"groups is at least 1 and staleness at least 0, not {groups} and {staleness}")
        self.replayed = 0  # groups that were started again, since their worker died
        self._groups, self._staleness = groups, staleness
        self._step = 0  # the one being filled
        self._taken = 0  # for it
        self._open: list[_Group[T]] = []

    @property
    def room(self) -> int:
        """How many groups may start now."""
        later = self._groups * self._staleness
        return max(0, max(0, self._groups - self._taken) + later - len(self._open))

    def start(self, play: Callable[[], shoal.Future[T]]) -> None:
        """`play` makes the call that plays a group. It is called now, and again if that worker dies."""
        self._open.append(_Group(play, play(), self._step + self._staleness))

    def take(self, count: int | None = None) -> list[T]:
        """Waits for a step's groups, and gives their results in the order of their starts.

        With a `count` it takes that many more for the same step, after as many starts beyond `room`.
        """
        count = self._groups if count is None else count
        if count > len(self._open):
            raise ValueError(f"take() needs {count} groups, but only {len(self._open)} are started")
        running = {group.future: group for group in self._open}
        finished: set[_Group[T]] = set()
        while True:
            for future in shoal.as_completed(list(running)):
                if not self._has_finished(group := running.pop(future)):
                    running[group.future] = group
                    break
                finished.add(group)
                if len(finished) >= count and (chosen := self._choose(finished, count)):
                    self._taken += count
                    taken = set(chosen)
                    self._open = [group for group in self._open if group not in taken]
                    return [group.future.result() for group in chosen]
            else:
                raise ValueError("more groups were started than `room` allowed, and some would be too stale")

    def advance(self) -> None:
        """Call it when the step's weights have been pushed."""
        self._step, self._taken = self._step + 1, 0

    def cancel(self) -> int:
        """Abandons the groups that are started and not taken, and says how many."""
        abandoned, self._open, self._taken = self._open, [], 0
        for group in abandoned:
            group.future.cancel(running=True)
        return len(abandoned)

    def _has_finished(self, group: _Group[T]) -> bool:
        try:
            group.future.result()
        except (shoal.WorkerDied, shoal.KeyMoved) as error:
            group.deaths += bool(error.started)
            if group.deaths > _MOST_DEATHS:
                raise
            self.replayed += 1
            group.future = group.play()
            return False
        return True

    def _choose(self, finished: set[_Group[T]], count: int) -> list[_Group[T]] | None:
        """The oldest that have finished, unless later steps could then not take the rest in time."""
        chosen: list[_Group[T]] = []
        left: Counter[int] = Counter()
        for group in self._open:
            if len(chosen) == count:
                left[group.due] += 1
            elif group in finished:
                chosen.append(group)
            elif group.future.done():  # its turn to be read is next
                return None
            else:
                left[group.due] += 1
        waiting = 0
        for due in sorted(left):
            waiting += left[due]
            if waiting > self._groups * (due - self._step):
                return None
        return chosen
