"""One member, as one channel sees it: from a hold, through a transfer, back to serving."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from typing import Any, Protocol

from shoal import _core
from shoal._runtime import Runtime
from shoal._util import timeouts
from shoal.weights._endpoint.pool import member as steps
from shoal.weights._endpoint.pool.protocol import OWN_FAULT, RESUME, WAIT, WAIT_TORN, Order, Outcome, submit

from .alignment import Alignment

UNUSABLE = -1  # as a version: the constructor's weights after a push, or half-written ones

_FAILURES = 3  # in a row, before the member is replaced
_LATE_HOLDS = 2  # in a row, before pushes cease to wait for it
_RETRY_SECONDS = 0.1  # for each of them
LONGEST_PATIENCE = 64  # times the first

Reply = Callable[[object], None]


class FedPool(Protocol):
    """What a pool's channels share."""

    driver: _core.Driver
    pool: int
    name: str
    last_version: int
    absent: set[int]

    def review(self, index: int) -> None: ...
    def forget(self, channel: str) -> None: ...


class Stage(enum.Enum):
    SERVING = enum.auto()
    HOLDING = enum.auto()  # its calls are deferred, and it waits for a plain call, its hook or its blocks
    READY = enum.auto()
    TAKING = enum.auto()
    FAILED = enum.auto()  # its hook has raised
    REPLACED = enum.auto()


class Target:
    def __init__(
        self, pool: FedPool, runtime: Runtime, channel: str, index: int, workers: list[int], version: int
    ) -> None:
        self.index, self.workers, self.version = index, workers, version
        self.stage = Stage.SERVING
        self.admission = _core.Admission.none if version == UNUSABLE else _core.Admission.all
        self.has_joined = False
        self.failures = 0  # of its own, in a row
        self.failure, self.failed_at = "", 0.0  # the last of them
        self.patience = 1  # with its silence in a transfer, as a multiple of the first
        self._pool, self._runtime, self._channel = pool, runtime, channel
        self._route = pool.driver.unordered_route("push", workers)
        self._alignment = Alignment(len(workers))
        self._held_at = 0.0
        self._is_busy = self._was_frozen = False
        self._late_holds = self._taking = 0
        self._outcomes: dict[int, Outcome] = {}  # by worker
        self._waiting: dict[int, Reply] = {}  # ranks that do nothing until they hear what is next

    def call(self, step: Callable[..., object], *args: Any, route: _core.Route | None = None) -> None:
        _forget(submit(self._runtime, route or self._route, step_name(step), *args))

    def call_packed(self, arguments: _core.Blob) -> None:
        _forget(self._route.submit(arguments, [], [], 0))

    def run(self, step: str, *args: Any, route: _core.Route | None = None) -> None:
        self.call(steps.run, self._channel, step, *args, route=route)

    def is_fed(self) -> bool:
        return self.has_joined and self.version != UNUSABLE

    # The hold

    def hold(self, now: float) -> None:
        self.stage, self._held_at = Stage.HOLDING, now
        self._admit(_core.Admission.none)
        self._is_busy = self._pool.driver.is_in_plain_call(self._pool.pool, self.index)
        self._alignment.begin()
        self._send_attempt()

    def on_holding(self, worker: int, attempt: int, count: int | None, is_ready: bool) -> None:
        if self.stage is Stage.SERVING:  # it was released in the middle of its hook
            self.run("resume")
        if self.stage is not Stage.HOLDING:
            return
        now = time.monotonic()
        self._alignment.note(worker, attempt, count, is_ready, now)
        if self._alignment.is_done():
            self.stage = Stage.READY
            if not self._is_busy:
                self._late_holds = self._late_holds + 1 if now > self._held_at + timeouts.PROMPT_MEMBER else 0
        elif not is_ready and self.version != UNUSABLE and self.admission is _core.Admission.none:
            self._is_busy = True
            self.run("allow_async_calls")
            self._admit(_core.Admission.own_calls)

    def on_fault(self, error: str) -> None:
        if self.stage is Stage.HOLDING:
            self.stage = Stage.FAILED
            self.blame(error)

    def align(self, now: float) -> None:
        if self.stage is Stage.HOLDING and self._alignment.try_again(now):
            self._send_attempt()

    def expected_until(self, copy_seconds: float) -> float:
        """To go on without it costs a snapshot, so even a busy one is worth a wait as long as that."""
        if self.stage is not Stage.HOLDING or not self.has_joined:
            return 0.0
        is_slow = self._is_busy or self._late_holds >= _LATE_HOLDS
        return self._held_at + copy_seconds + (0 if is_slow else timeouts.PROMPT_MEMBER)

    def release(self) -> None:
        """There is nothing newer for it after all."""
        self.run("resume")
        self._serve()

    # The transfer

    def take(self, order: Order) -> None:
        self.stage, self._taking, self._outcomes, self._was_frozen = Stage.TAKING, order.version, {}, False
        self._admit(_core.Admission.none)
        if not self._waiting:
            self.run("take", tuple(order))
            return
        if others := [worker for worker in self.workers if worker not in self._waiting]:
            self.run("take", tuple(order), route=self._pool.driver.unordered_route("push", others))
        self._tell_waiting(tuple(order))

    def note_frozen(self) -> None:
        """What it reads from here on may be of a later transfer."""
        if not self._was_frozen:
            self._was_frozen, self.patience = True, min(2 * self.patience, LONGEST_PATIENCE)

    def on_taken(self, worker: int, reply: Reply, outcome: Outcome) -> None:
        """All its ranks resume, or none."""
        self._outcomes[worker] = outcome
        if outcome.fault and not outcome.is_torn:
            reply(WAIT)
        else:
            self._waiting[worker] = reply
        if len(self._outcomes) < len(self.workers) or self.stage is Stage.REPLACED:
            return
        if not (self._was_frozen or any(one.fault for one in self._outcomes.values())):
            self.version = self._taking
            self._tell_waiting(RESUME)
            self._serve()
            return
        self.stage, self.version = Stage.READY, UNUSABLE if self._waiting else self.version
        if not self._was_frozen and (
            own := [one for one in self._outcomes.values() if one.fault == OWN_FAULT]
        ):
            self.blame(own[0].error)

    def is_due_a_transfer(self) -> bool:
        return self.stage is Stage.READY or (self.stage is Stage.TAKING and not self._was_frozen)

    def retry_at(self) -> float:
        return self.failed_at + self.failures * _RETRY_SECONDS

    def stop_waiting(self) -> None:
        """No transfer is coming soon, so its tasks go on, and fail."""
        self._tell_waiting(WAIT_TORN)

    def blame(self, error: str) -> None:
        self.failures, self.failure, self.failed_at = self.failures + 1, error, time.monotonic()
        if self.failures == 1:
            _core.report(f"member {self.index} of pool '{self._pool.name}' failed to take a push: {error}")
        if self.failures >= _FAILURES:
            self.replace(f"it failed to take the weights {_FAILURES} times in a row. The last: {error}")

    def replace(self, reason: str) -> None:
        self.stage = Stage.REPLACED
        self._pool.driver.kill_member(self._pool.pool, self.index, reason.rstrip("."))

    def _send_attempt(self) -> None:
        self.run("hold", self._alignment.attempt, self._alignment.least, self._alignment.most)

    def _tell_waiting(self, what: object) -> None:
        while self._waiting:
            self._waiting.popitem()[1](what)

    def _serve(self) -> None:
        self.stage, self.failures = Stage.SERVING, 0
        self._admit(_core.Admission.all)

    def _admit(self, admission: _core.Admission) -> None:
        if admission is not self.admission:
            self.admission = admission
            self._pool.review(self.index)


def step_name(step: Callable[..., object]) -> str:
    return f"{steps.__name__}:{step.__name__}"


def _forget(call: _core.Call) -> None:
    call.abandon(forgive=True)
    call.hush()  # it fails only with its worker
