"""Calls the reward for many groups at once. A hang or a crash there costs one completion."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any, TypeVar
from uuid import UUID, uuid4

import shoal
from shoal.recipes._console import warn
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.admission import ASK_AGAIN
from shoal.recipes.grpo._rewards.reward import Answer, Failure, Refusal, Reward, Taker, Verdict
from shoal.recipes.grpo._rewards.reward_function import Group, Log
from shoal.recipes.grpo._rewards.scores import broken_from_the_start, title

T = TypeVar("T")

TIME_TO_START = 10  # time-outs that a worker's first call gets, in which it may load a model
OPEN_CALLS = 64  # of async rewards, for each worker
_PLAIN_CALLS = 2  # for each worker: the one that it runs, and its next
_FAILURES_IN_A_ROW = 16  # after which the reward is suspected of being broken
_TIMEOUTS_FROM_THE_START = 3
_FAILED_STARTS = 2  # in a row, after which new workers start on whatever comes
_PAUSES = 1, 4  # seconds between the tries of a suspected reward


@dataclass
class Outcome:
    values: list[list[float] | Failure]  # as in a `Verdict`
    log: Log
    retried: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Ended(Failure):
    """By a death or a deadline."""

    is_own_fault: bool  # or else another call on the same worker may have caused it


class Caller:
    """Of one of the actor's methods. A call that fails is narrowed down to the completions at fault."""

    def __init__(self, pool: shoal.Pool[Reward], method: str, calls_overlap: bool, options: Options) -> None:
        self._pool, self._method, self._calls_overlap, self._options = pool, method, calls_overlap, options
        self._is_async = method == Reward.score_async.__name__
        # Few groups wait in the pool, so that a broken reward is noticed early.
        self._width, self._widened = options.reward_workers, -1.0
        self._room = asyncio.Semaphore(self._width)
        self._starting, self._probing, self._alone = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._scored: Group | None = None  # the last completion that the reward took
        self._failures: list[str] = []  # since then
        self._timeouts = self._starts = self._failed_starts = 0
        self._error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self._pool, self._method, self._calls_overlap, self._options)

    async def score(self, group: Group) -> Outcome:
        async with self._room:
            outcome = await self._narrowed(group)
            self._widen()
            return outcome

    def _widen(self) -> None:
        """Once the reward is known to work, and when its pool has grown. Asking for the size blocks."""
        if self._scored and self._room.locked() and time.monotonic() > self._widened + 1:
            self._widened = time.monotonic()
            width = len(self._pool) * (OPEN_CALLS if self._is_async else _PLAIN_CALLS)
            while self._width < width:
                self._width += 1
                self._room.release()

    async def _narrowed(self, group: Group) -> Outcome:
        async with self._probing:  # an outage should not use up the groups that wait
            self._raise_if_broken()
        result = await self._try(group)
        if isinstance(result, Failure) and len(group.completions) > 1:
            each = await self._each_of(group)
            log = Log([one.log.extras[0] for one in each], [pair for one in each for pair in one.log.metrics])
            return Outcome([one.values[0] for one in each], log, [result.cause])
        if isinstance(result, _Ended) and not result.is_own_fault:
            result = await self._try_alone(group)
        outcome = Outcome(*result) if isinstance(result, Verdict) else Outcome([result], Log([{}]))
        await self._note(group, outcome)
        return outcome

    async def _each_of(self, group: Group) -> list[Outcome]:
        singles = [group.only([copy]) for copy in range(len(group.completions))]
        if not (self._is_async and self._scored):
            return [await self._narrowed(one) for one in singles]
        try:
            async with asyncio.TaskGroup() as tasks:
                each = [tasks.create_task(self._narrowed(one)) for one in singles]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in each]

    async def _try(self, group: Group, ticket: UUID | None = None) -> Verdict | Failure:
        while True:
            starts = self._starts
            is_patient = not self._scored or self._failed_starts >= _FAILED_STARTS
            taker: Taker = "any" if is_patient else "started"
            deadline = None if is_patient else self._options.reward_timeout
            if ticket:
                await self._reserve(ticket)
            try:
                call = self._pool.call(self._method, key=ticket, deadline=deadline)(group, taker, ticket)
                result: Answer = await self._result_of(call)
            except shoal.KeyMoved:
                continue
            except shoal.DeadlineExceeded as error:
                self._timeouts += 1
                advice = "If it is only slow, raise --reward-timeout"
                return _Ended(f"{error}\n{advice}", is_own_fault=is_patient or not self._is_async)
            except shoal.WorkerDied as death:
                return _Ended(str(death), is_own_fault=not self._calls_overlap)
            if not isinstance(result, Refusal):
                return result
            if result is Refusal.BUSY:
                await asyncio.sleep(ASK_AGAIN)
            else:
                await self._start_workers(starts)

    async def _try_alone(self, group: Group) -> Verdict | Failure:
        if not self._calls_overlap:
            return await self._try(group)
        async with self._alone:
            ticket = uuid4()
            try:
                return await self._try(group, ticket)
            finally:
                self._pool.release(ticket)

    async def _reserve(self, ticket: UUID) -> None:
        """In a call of its own, so that a crash meanwhile is not held against the completion."""
        while True:
            with contextlib.suppress(shoal.KeyMoved, shoal.DeadlineExceeded, shoal.WorkerDied):
                if await self._result_of(self._pool.call(Reward.reserve, key=ticket)(ticket)):
                    return
            await asyncio.sleep(ASK_AGAIN)

    async def _result_of(self, call: shoal.Future[T]) -> T:
        try:
            return await call
        except asyncio.CancelledError:
            call.cancel(running=self._is_async)  # a plain one would cost its worker, with all it has loaded
            raise

    async def _start_workers(self, starts: int) -> None:
        """On a completion that is known to end, or one that hangs would get the time to start."""
        async with self._starting:
            if starts == self._starts:  # or else another group has just seen to it
                try:
                    await self._result_of(self._pool.all(self._method)(self._scored, "unstarted"))
                except (shoal.DeadlineExceeded, shoal.WorkerDied):
                    self._failed_starts += 1
                else:
                    self._failed_starts = 0
                self._starts += 1

    async def _note(self, group: Group, outcome: Outcome) -> None:
        for copy, value in enumerate(outcome.values):
            if isinstance(value, Failure):
                self._failures.append(value.cause)
            else:
                self._scored, self._failures, self._failed_starts = group.only([copy]), [], 0
        if self._scored:
            if len(self._failures) >= min(_FAILURES_IN_A_ROW, self._options.prompts * self._options.group):
                await self._probe(self._scored)
        elif len(self._failures) >= _FAILURES_IN_A_ROW or self._timeouts >= _TIMEOUTS_FROM_THE_START:
            self._error = self._error or broken_from_the_start(self._failures, self._options)
        self._raise_if_broken()

    async def _probe(self, scored: Group) -> None:
        """Is it these completions, or has the reward stopped working?"""
        name, pauses, failures = title(self._options), list(_PAUSES), self._failures
        async with self._probing:
            if self._error or failures is not self._failures:  # another group has found out
                return
            while failure := await self._failure_on(scored):
                if not pauses:
                    what = f"{name} has stopped working, even on what it scored before"
                    self._error = shoal.Error(f"{what}: {failure.cause}")
                    return
                warn(f"Even what {name} scored before now fails. Trying again in {pauses[0]} s")
                await asyncio.sleep(pauses.pop(0))
            self._failures = []

    async def _failure_on(self, group: Group) -> Failure | None:
        result = await self._try_alone(group)
        value = result.values[0] if isinstance(result, Verdict) else result
        return value if isinstance(value, Failure) else None

    def _raise_if_broken(self) -> None:
        if self._error:
            raise type(self._error)(*self._error.args)  # each group's own, with its own traceback
