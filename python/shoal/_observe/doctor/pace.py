"""Tells work that moves at its usual pace from work that has stopped."""

import functools

from ..records.events import CALL_NUMBERS
from ..records.serving import Queue, QueueEnd
from ..records.state import Process, State

QUIET_SECONDS = 2.0
# A call is overdue after some times the longest before it, once there have been enough to go by.
OVERDUE_TIMES = 3
_KNOWN_AFTER_CALLS = 3

_Topic = tuple[int, int, str]  # the spawn, the guest and the method


class Pace:
    def __init__(self, state: State) -> None:
        self._state = state

    def longest_like(self, worker: Process) -> float | None:
        """The longest that its present method has taken in its mesh."""
        call = next((call for call in worker.open if call["id"] == worker.call), None)
        return self._longest.get(
            (worker.spawn, *((call["guest"], call["name"]) if call else (0, worker.method)))
        )

    def is_overdue(self, worker: Process) -> bool:
        longest = self.longest_like(worker)
        return longest is not None and worker.call_seconds >= max(QUIET_SECONDS, OVERDUE_TIMES * longest)

    def is_moving(self, process: Process) -> bool:
        """Whether it has just begun, finished or sent something, or works on a call that is not overdue."""
        if process.has_ended:
            return False
        if not process.id and process.condition == "computing":
            return True
        is_working = process.open_calls and not process.waiting_for
        if is_working and self.longest_like(process) is not None and not self.is_overdue(process):
            return True
        return quiet_seconds(process) < QUIET_SECONDS

    @functools.cached_property
    def is_run_moving(self) -> bool:
        return any(map(self.is_moving, [self._state.driver, *self._state.workers.values()]))

    @functools.cached_property
    def _longest(self) -> dict[_Topic, float]:
        longest: dict[_Topic, float] = {}
        known = set()
        for worker in self._state.workers.values():
            for total in worker.totals:
                topic = worker.spawn, total["guest"], total["name"]
                if total["kind"] in CALL_NUMBERS:
                    longest[topic] = max(longest.get(topic, 0), total["longest"])
                    known.update([topic] if total["calls"] >= _KNOWN_AFTER_CALLS else [])
        return {topic: longest[topic] for topic in known}


def quiet_seconds(process: Process) -> float:
    ends, starts = (total["since_last"] for total in process.totals), (one["seconds"] for one in process.open)
    return min([process.age, *ends, *starts])


def is_flowing(end: QueueEnd) -> bool:
    return end.since_last < max(QUIET_SECONDS, OVERDUE_TIMES * end.longest_pause)


def is_in_use(queue: Queue) -> bool:
    """Whether items have just passed, or are awaited for no longer than usual."""
    return any(
        end.items and (is_flowing(end) if other.waiting else end.since_last < QUIET_SECONDS)
        for end, other in [(queue.puts, queue.takes), (queue.takes, queue.puts)]
    )
