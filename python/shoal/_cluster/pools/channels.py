"""A pool's weight channels, which between them decide when a member may serve."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shoal import _core
from shoal._errors import Error

if TYPE_CHECKING:
    from .pushes.coordinator import Coordinator
    from .pushes.target import Target


@dataclass
class _Standing:
    workers: list[int]
    admission: _core.Admission = _core.Admission.all
    is_built: bool = False
    is_ready: bool = False  # it was built, and has had its weights


class PoolChannels:
    """All of it runs under the lock, which the event thread holds already."""

    def __init__(
        self,
        driver: _core.Driver,
        pool: int,
        name: str,
        lock: threading.RLock,
        on_ready: Callable[[int], None],
    ) -> None:
        self.driver, self.pool, self.name = driver, pool, name
        self.last_version = 0  # on any of them, so that no member sees one number twice
        self.absent: set[int] = set()  # members that have ended, and are yet to be replaced
        self._lock, self._on_ready = lock, on_ready
        self._members: dict[int, _Standing] = {}
        self._coordinators: dict[str, Coordinator] = {}

    # For the thread that changes members.

    def add_member(self, index: int, workers: list[int], answering: int) -> None:
        """A member that lacks weights is told to defer its calls before any can reach it."""
        with self._lock:
            self.absent.discard(index)
            member = self._members[index] = _Standing(workers)
            if self.last_version and not self._coordinators:
                _core.report(
                    f"member {index} of pool '{self.name}' starts with its constructor's weights, since the "
                    "channel that fed the others was closed. Keep it open for as long as the pool serves."
                )
            for coordinator in self._coordinators.values():
                coordinator.roster.add(index, workers)
            member.admission = self._admission_of(index)
            self.driver.add_member(
                self.pool, index, workers, answering, member.admission is _core.Admission.all
            )

    def drop_member(self, index: int) -> None:
        with self._lock:
            self.absent.discard(index)

    def close(self) -> None:
        with self._lock:
            while self._coordinators:
                self._coordinators.popitem()[1].close()

    # For the event thread.

    def on_built(self, index: int) -> None:
        self._members[index].is_built = True
        self.review(index)

    def on_gone(self, index: int) -> None:
        del self._members[index]
        self.absent.add(index)
        for coordinator in self._coordinators.values():
            coordinator.remove_member(index)

    def on_message(
        self, worker: int, reply: Callable[[object], None] | None, channel: str, verb: str, *args: Any
    ) -> None:
        if verb == "connect":
            from .pushes.coordinator import Coordinator

            coordinator = self._coordinators[channel] = Coordinator(self, pickle.loads(args[0]))
            for index, member in self._members.items():
                coordinator.roster.add(index, member.workers)
            coordinator.handle(worker, reply, verb)
        elif channel in self._coordinators:
            self._coordinators[channel].handle(worker, reply, verb, *args)
        elif reply:
            reply(Error("the channel is closed"))

    def advance(self) -> float | None:
        """Returns the seconds after which it is due again, even with no event."""
        waits = [coordinator.advance() for coordinator in list(self._coordinators.values())]
        return min((wait for wait in waits if wait is not None), default=None)

    # For coordinators.

    def review(self, index: int) -> None:
        member = self._members[index]
        if (admission := self._admission_of(index)) is not member.admission:
            member.admission = admission
            self.driver.admit(self.pool, index, admission)
        if (
            member.is_built
            and not member.is_ready
            and all(target.is_fed() for target in self._targets(index))
        ):
            member.is_ready = True
            self._on_ready(index)

    def forget(self, channel: str) -> None:
        self._coordinators.pop(channel).close()
        for index in self._members:
            self.review(index)

    def _targets(self, index: int) -> list[Target]:
        return [coordinator.roster.targets[index] for coordinator in self._coordinators.values()]

    def _admission_of(self, index: int) -> _core.Admission:
        each = (target.admission for target in self._targets(index))
        return min(each, key=lambda admission: admission.value, default=_core.Admission.all)
