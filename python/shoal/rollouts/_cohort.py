"""Episodes that take their turns together, so that a sampler's batches do not depend on timing."""

import asyncio
import time
from collections import defaultdict
from typing import NamedTuple

from shoal.rollouts._samplers.sampler import Completion, Request
from shoal.rollouts._session import Session

_SECONDS_TO_JOIN = 10.0  # after a worker's death, the groups that had finished never come


class Cohort(NamedTuple):
    """Give an equal one to each `play` that takes part. They must be of one `Policy`.

    One episode may be waiting for another, as behind an agent's semaphore. So after `patience` seconds
    without a request the cohort breaks up: each turn is then its own call, and timing can change rounding.
    """

    name: str
    episodes: int  # in all of them
    patience: float = 2.0  # `math.inf` if its episodes never wait for each other


Cohort.__module__ = "shoal.rollouts"


class _Turn(NamedTuple):
    place: int
    request: Request
    answer: asyncio.Future[Completion | None]  # None if the cohort has broken up


class Rounds:
    """A round is one call to the sampler, with the next request of every episode that has not ended."""

    def __init__(self, cohort: Cohort, session: Session) -> None:
        self.session, self._cohort = session, cohort
        self._absent = cohort.episodes  # those that have yet to join
        self._joined = 0
        self._open: set[int] = set()
        self._askers: dict[int, float] = {}  # since when each has waited for the others
        self.held = defaultdict[int, float](float)  # for how long in all
        self._turns: list[_Turn] = []  # of the next round
        self._next: asyncio.Handle | None = None
        self._round: asyncio.Task[None] | None = None
        self._has_broken_up = False

    @property
    def is_empty(self) -> bool:
        return not self._open

    def join(self) -> int:
        """An episode's place."""
        self._joined += 1
        self._absent -= 1
        self._open.add(self._joined)
        return self._joined

    def leave(self, place: int) -> None:
        if place in self._open:
            self._open.remove(place)
            self._askers.pop(place, None)
            self._go_on()

    async def ask(self, place: int, request: Request) -> Completion:
        if place in self._open and not self._has_broken_up:
            self._turns.append(turn := _Turn(place, request, asyncio.get_running_loop().create_future()))
            self._askers.setdefault(place, time.monotonic())
            self._go_on()
            if completion := await turn.answer:
                return completion
        return await self.session.complete(request)

    def _go_on(self) -> None:
        if self._next:
            self._next.cancel()
        if self._round or not self._turns:
            return
        loop = asyncio.get_running_loop()
        if self._absent > 0 and self._open:
            self._next = loop.call_later(
                min(self._cohort.patience, _SECONDS_TO_JOIN), self._do_without_absent
            )
        elif len(self._askers) < len(self._open):
            self._next = loop.call_later(self._cohort.patience, self._break_up)
        else:  # not at once, since the last episode may be asking for several turns together
            self._next = loop.call_soon(self._start_round)

    def _do_without_absent(self) -> None:
        self._absent = 0
        self._go_on()

    def _break_up(self) -> None:
        self._has_broken_up = True
        for turn in self._take_turns():
            turn.answer.set_result(None)

    def _start_round(self) -> None:
        if turns := sorted(self._take_turns(), key=_order):
            self._round = asyncio.create_task(self._play_round(turns))

    def _take_turns(self) -> list[_Turn]:
        for place, since in self._askers.items():
            self.held[place] += time.monotonic() - since
        turns, self._turns, self._askers = self._turns, [], {}
        for turn in turns:
            if turn.place not in self._open:  # its episode left it open
                turn.answer.cancel()
        return [turn for turn in turns if not turn.answer.done()]

    async def _play_round(self, turns: list[_Turn]) -> None:
        try:
            completions = await self.session.generate([turn.request for turn in turns], self._cohort.name)
            for turn, completion in zip(turns, completions, strict=True):
                if not turn.answer.done():
                    turn.answer.set_result(completion)
        except Exception as error:
            for turn in turns:
                if not turn.answer.done():
                    turn.answer.set_exception(error)
        finally:
            for turn in turns:
                turn.answer.cancel()  # if this was
            self._round, self._askers = None, dict.fromkeys(self._askers, time.monotonic())
            self._go_on()


def _order(turn: _Turn) -> tuple[list[int], int, int, int]:
    """By content, since groups may join in any order."""
    request = turn.request
    return request.prompt, request.seed or 0, request.copy, request.max_tokens
