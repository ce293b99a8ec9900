"""Calls that keep to one sampler for its cache, and move on when it is gone."""

import uuid

import shoal
from shoal.rollouts._samplers.sampler import Completion, Request, Sampler

_MOST_DEATHS = 3  # in one call; more means that the call itself kills them


class Session:
    def __init__(self, samplers: shoal.Pool[Sampler]) -> None:
        self._samplers, self._key = samplers, uuid.uuid4().hex
        self._generate = samplers.call(Sampler.generate, key=self._key)
        self.failure: Exception | None = None  # of the samplers, which is no episode's own

    async def generate(self, requests: list[Request], cohort: str | None = None) -> list[Completion]:
        deaths = 0
        while True:
            try:
                return await self._generate(requests, cohort)
            except shoal.KeyMoved:
                pass
            except Exception as error:
                if not isinstance(error, shoal.WorkerDied) or (deaths := deaths + 1) > _MOST_DEATHS:
                    self.failure = error
                    raise

    def close(self) -> None:
        self._samplers.release(self._key)
