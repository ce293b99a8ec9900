"""Calls that keep to one sampler for its cache, and move on when it is gone."""

import asyncio
import functools
import uuid
from collections.abc import Callable
from typing import Any

import shoal
from shoal import weights
from shoal.rollouts._deaths import tell_of_death
from shoal.rollouts._samplers.sampler import Completion, Request, Sampler

_MOST_LOSSES = 3  # of one call; more means that the call itself kills the samplers
_SECONDS_TO_MEND = 0.5  # for the pool to learn that a member's weights are torn, and hold its calls


class Session:
    def __init__(self, samplers: shoal.Pool[Sampler]) -> None:
        self._samplers, self._key = samplers, uuid.uuid4().hex
        # By name, since looking the function up in the samplers' class would import torch here.
        self._generate: Callable[..., shoal.Future[Any]] = samplers.call("plain_generate", key=self._key)
        self._calls: set[shoal.Future[Any]] = set()  # that may still hold a sampler's room
        self._is_closed = False
        self.failure: Exception | None = None  # of the samplers, which is no episode's own

    async def complete(self, request: Request) -> Completion:
        return (await self.generate([request]))[0]

    async def generate(self, requests: list[Request], cohort: str | None = None) -> list[Completion]:
        losses = 0
        while not self._is_closed:
            self._calls.add(call := self._generate(list(map(tuple, requests)), cohort))
            try:
                made = await call
                self._calls.discard(call)
                return list(map(Completion._make, made))
            except shoal.KeyMoved:
                pass
            except Exception as error:
                if self._is_closed:
                    break
                losses += 1
                if isinstance(error, shoal.WorkerDied) and losses > _MOST_LOSSES:
                    self.failure = _given_up(error)
                    raise self.failure from error
                if not isinstance(error, shoal.WorkerDied | weights.Incomplete) or losses > _MOST_LOSSES:
                    self.failure = error
                    raise
                if isinstance(error, weights.Incomplete):
                    await asyncio.sleep(_SECONDS_TO_MEND)
                else:
                    tell_of_death(str(error), "Its episodes go on with another sampler.")
            finally:
                self._end(call)
        raise asyncio.CancelledError  # a turn that its episode left open

    def close(self) -> None:
        self._is_closed = True
        for call in list(self._calls):
            self._end(call)
        self._samplers.release(self._key)

    def _end(self, call: shoal.Future[Any]) -> None:
        """A call goes on when its awaiting is cancelled. Cancelling it waits for the sampler's answer."""
        if call in self._calls:
            self._calls.remove(call)
            if call.done():
                call.cancel()  # or an error that came too late to be read would fail the program
            else:
                asyncio.get_running_loop().run_in_executor(None, functools.partial(call.cancel, running=True))


def _given_up(death: shoal.WorkerDied) -> shoal.Error:
    """No `WorkerDied`, which a schedule would take for this worker's, and play the group again."""
    return shoal.Error(
        f"{death}\nOne turn has lost its sampler {_MOST_LOSSES + 1} times, so may be the cause."
    )
