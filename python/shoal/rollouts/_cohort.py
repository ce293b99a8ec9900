"""Episodes that take their turns together, so that a sampler's batches do not depend on timing."""

import asyncio
import functools
from typing import NamedTuple

from shoal.rollouts._samplers.sampler import Completion, Request
from shoal.rollouts._session import Session

# Seconds without a new request. One episode may be waiting for another, as behind an agent's semaphore.
_PATIENCE = 2.0


class Cohort(NamedTuple):
    """Give an equal one to each `play` that takes part. They must be of one `Policy`."""

    name: str
    episodes: int  # in all of them


class Rounds:
    """A round is one call to the sampler, with the next request of every episode that has not ended."""

    def __init__(self, cohort: Cohort, session: Session) -> None:
        self.session, self._name = session, cohort.name
        self._absent = cohort.episodes  # those that have yet to join
        self._joined = 0
        self._open: set[int] = set()
        self._late: set[int] = set()  # not waited for, until they ask again
        self._asked: list[tuple[int, Request, asyncio.Future[Completion]]] = []
        self._askers: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._rounds: set[asyncio.Task[list[Completion]]] = set()

    @property
    def is_empty(self) -> bool:
        return not self._open

    def join(self) -> int:
        """An episode's place in each round."""
        self._joined += 1
        self._absent -= 1
        self._open.add(self._joined)
        return self._joined

    def leave(self, place: int) -> None:
        for places in self._open, self._late, self._askers:
            places.discard(place)
        self._go_on()
        if self.is_empty:
            for task in self._rounds:
                task.cancel()

    async def ask(self, place: int, request: Request) -> Completion:
        answer = asyncio.get_running_loop().create_future()
        self._asked.append((place, request, answer))
        self._askers.add(place)
        self._late.discard(place)
        self._go_on()
        return await answer  # type: ignore[no-any-return]

    def _go_on(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._absent <= 0 and len(self._askers) + len(self._late) >= len(self._open):
            self._start_round()
        elif self._asked:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self._stop_waiting)

    def _stop_waiting(self) -> None:
        self._absent, self._late = 0, self._open - self._askers
        self._start_round()

    def _start_round(self) -> None:
        asked = sorted((one for one in self._asked if not one[2].done()), key=lambda one: one[0])
        self._asked, self._askers = [], set()
        if asked:
            _, requests, answers = map(list, zip(*asked, strict=True))
            task = asyncio.create_task(self.session.generate(requests, self._name))
            self._rounds.add(task)
            task.add_done_callback(functools.partial(self._answer, answers))

    def _answer(
        self, answers: list[asyncio.Future[Completion]], task: asyncio.Task[list[Completion]]
    ) -> None:
        self._rounds.discard(task)
        error = None if task.cancelled() else task.exception()
        for index, answer in enumerate(answers):
            if answer.done():
                continue
            if task.cancelled():
                answer.cancel()
            elif error:
                answer.set_exception(error)
            else:
                answer.set_result(task.result()[index])
