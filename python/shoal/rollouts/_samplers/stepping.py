"""Serves calls from an engine in this process, a decode step at a time."""

import asyncio
import contextlib
import itertools
import traceback
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import shoal
from shoal import weights
from shoal.rollouts._samplers.ending import end_member
from shoal.rollouts._samplers.sampler import Completion, Request, Sampler


class Token(NamedTuple):
    key: int  # of its request
    id: int
    log_prob: float
    is_stop: bool


@dataclass
class Plan:
    """What an engine does before a step. It is all that the ranks of one engine must agree on."""

    aborted: list[int] = field(default_factory=list)
    added: dict[int, Request] = field(default_factory=dict)  # by keys that are never used again
    cohort: str | None = None  # of those added, which then have the engine to themselves
    rests: bool = False
    steps: bool = False  # whether any request is left to run


@dataclass(eq=False)
class _Call:
    requests: dict[int, Request]  # none for `rest`
    cohort: str | None
    answer: asyncio.Future[None]
    tokens: dict[int, list[tuple[Token, int]]]  # each with its version
    left: int  # requests that have not ended

    @property
    def runs_alone(self) -> bool:
        return self.cohort is not None or not self.requests


class SteppingSampler(Sampler):
    """Calls start in the order of their coming, so none starves.

    A subclass is the engine. But for `_check`, its methods run in `_thread`, and no push lands meanwhile.

    An engine of several ranks gives each its `rank`. The first leads: it alone serves calls, and `_share`s
    each step's plan. The others carry those plans out. A failure ends them all, as they may be out of step.
    """

    def __init__(self, *, rank: int | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._follows, self._has_other_ranks = bool(rank), rank is not None
        self._keys = itertools.count()
        self._waiting: deque[_Call] = deque()
        self._running: dict[int, _Call] = {}  # by the key of each request in the engine
        self._loop: asyncio.Task[None] | None = None
        self._pushes_seen = 0
        try:
            weights.version()
            self._is_in_worker = True
        except shoal.Error:
            self._is_in_worker = False

    async def generate(self, requests: list[Request], cohort: str | None = None) -> list[Completion]:
        if self._follows or not requests:
            self._start_loop()
            return []
        for request in requests:
            self._check(request)
        call = await self._serve(requests, cohort)
        return [_completion(tokens) for tokens in call.tokens.values()]

    async def rest(self) -> None:
        if self._follows:
            self._start_loop()
        else:
            await self._serve([], None)

    def version(self) -> int:
        """What tokens that are sampled now are marked with."""
        return self._pushes()

    def _check(self, request: Request) -> None:
        """Raises for a request that would fail a step, and so the calls beside it."""
        numbers = request.max_tokens, request.copy, request.seed or 0
        if not all(isinstance(number, int) for number in numbers):
            raise TypeError(f"a request's max_tokens, copy and seed are whole numbers, not {numbers}")
        if not isinstance(request.began, int | float):
            raise TypeError(f"a request's began is a time in seconds, not {request.began!r:.80}")
        if not request.prompt or request.max_tokens < 1 or request.copy < 0:
            raise ValueError(
                "a request needs a prompt, room for a token and a copy from 0 on, but has "
                f"{len(request.prompt)} tokens, max_tokens={request.max_tokens} and copy={request.copy}"
            )
        if not (request.temperature > 0 and 0 < request.top_p <= 1):
            raise ValueError(
                f"a request needs a temperature above 0 and a top_p in (0, 1], not {request.temperature} and "
                f"{request.top_p}. For the likeliest tokens, give it no seed"
            )

    @abstractmethod
    def _add(self, requests: dict[int, Request], cohort: str | None) -> None: ...

    @abstractmethod
    def _abort(self, keys: list[int]) -> None:
        """Of requests that have not ended."""

    @abstractmethod
    def _step(self) -> Iterable[Token]:
        """The new tokens. The engine ends a request at a stop token, or at its `max_tokens`."""

    @abstractmethod
    def _reset(self) -> None:
        """After a failure: abandons all requests, and must not read the weights."""

    @abstractmethod
    def _rest(self) -> None:
        """No request is open."""

    def _weights_changed(self) -> None:
        """Before the first step on pushed weights, whether or not the channel has an `after` hook."""

    def _share(self, plan: Plan | None) -> Plan:
        """A broadcast from the leader. A follower gives None, and may wait here for any time."""
        assert plan
        return plan

    async def _serve(self, requests: list[Request], cohort: str | None) -> _Call:
        keyed = {next(self._keys): request for request in requests}
        answer = asyncio.get_running_loop().create_future()
        call = _Call(keyed, cohort, answer, {key: [] for key in keyed}, len(keyed))
        self._waiting.append(call)
        self._start_loop()
        await answer
        return call

    def _start_loop(self) -> None:
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._follow() if self._follows else self._lead())

    async def _lead(self) -> None:
        run = asyncio.get_running_loop().run_in_executor
        while self._waiting or self._running:
            started: list[_Call] = []
            try:
                async with self._reading():
                    plan, started = self._plan()
                    pushes, version = self._pushes(), self.version()
                    tokens = await run(self._thread, self._share_and_carry_out, plan, pushes)
                self._deliver(tokens, version)
                if plan.rests:
                    _settle(started[0])
            except Exception as error:
                if self._has_other_ranks:
                    end_member(traceback.format_exc())
                failed = {*started, *self._running.values(), *self._waiting}
                self._running.clear()
                self._waiting.clear()
                with contextlib.suppress(Exception):  # the first cause says more
                    await run(self._thread, self._reset)
                for call in failed:
                    _settle(call, error)

    async def _follow(self) -> None:
        """It waits outside a block, so that pushes land while the engine is idle."""
        run = asyncio.get_running_loop().run_in_executor
        while True:
            plan = await run(self._thread, self._share, None)
            try:
                async with self._reading():
                    await run(self._thread, self._carry_out, plan, self._pushes())
            except Exception:
                end_member(traceback.format_exc())

    def _plan(self) -> tuple[Plan, list[_Call]]:
        plan = Plan(aborted=[key for key, call in self._running.items() if call.answer.cancelled()])
        for key in plan.aborted:
            del self._running[key]
        started = []
        while self._waiting and not plan.rests:
            call, other = self._waiting[0], next(iter(self._running.values()), None)
            if not call.answer.cancelled():
                if other and (other.runs_alone or call.runs_alone):
                    break
                started.append(call)
                self._running |= dict.fromkeys(call.requests, call)
                plan.added |= call.requests
                plan.cohort, plan.rests = call.cohort, not call.requests
            self._waiting.popleft()
        plan.steps = bool(self._running)
        return plan, started

    def _share_and_carry_out(self, plan: Plan, pushes: int) -> list[Token]:
        return self._carry_out(self._share(plan), pushes)

    def _carry_out(self, plan: Plan, pushes: int) -> list[Token]:
        if pushes != self._pushes_seen:
            self._weights_changed()
            self._pushes_seen = pushes
        if plan.aborted:
            self._abort(plan.aborted)
        if plan.rests:
            self._rest()
        if plan.added:
            self._add(plan.added, plan.cohort)
        return list(self._step()) if plan.steps else []

    def _deliver(self, tokens: list[Token], version: int) -> None:
        for token in tokens:
            call = self._running[token.key]
            (made := call.tokens[token.key]).append((token, version))
            if token.is_stop or len(made) == call.requests[token.key].max_tokens:
                del self._running[token.key]
                call.left -= 1
                if not call.left:
                    _settle(call)

    def _pushes(self) -> int:
        return weights.version() if self._is_in_worker else 0

    def _reading(self) -> contextlib.AbstractAsyncContextManager[object]:
        return weights.reading() if self._is_in_worker else contextlib.nullcontext()


def _settle(call: _Call, error: Exception | None = None) -> None:
    if call.answer.done():
        return
    if error:
        call.answer.set_exception(error)
    else:
        call.answer.set_result(None)


def _completion(made: list[tuple[Token, int]]) -> Completion:
    tokens = [token for token, _ in made]
    return Completion(
        tokens=[token.id for token in tokens],
        log_probs=[token.log_prob for token in tokens],
        versions=[version for _, version in made],
        is_truncated=not tokens[-1].is_stop,
    )
