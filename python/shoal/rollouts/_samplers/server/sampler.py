"""A member lives as long as its server serves. Its replacement waits for that, and so gets no calls."""

import asyncio
import math
import sys
import time
from collections.abc import Collection
from typing import Any, NoReturn

import shoal
from shoal.rollouts._samplers.ending import end_member
from shoal.rollouts._samplers.sampler import Completion, Request, Sampler
from shoal.rollouts._samplers.server.client import (
    GENERATE,
    HEALTH,
    MODELS,
    VERSION,
    Client,
    Missing,
    Paused,
    Unavailable,
)
from shoal.rollouts._samplers.vllm_settings import fitted, sampling_settings

# Seconds
_BETWEEN_TRIES, _BETWEEN_REMINDERS, _WHILE_PAUSED = 0.5, 60.0, 0.1
_BETWEEN_CHECKS, _SILENCE = 5.0, 30.0

_UNPUSHED = "default"  # vLLM's label for its checkpoint's weights
_PUSHED_ADAPTER = "shoal:"  # how the path of one begins

# A nucleus of one token, whose log-probability is then 0.
_PROBE = Request([0], max_tokens=4, seed=0, temperature=2.0, top_p=1e-6)


class ServerSampler(Sampler):
    """Samples from one `vllm serve`, to which `shoal.integrations.vllm.connect` pushes the weights.

    Args:
        model: The name to ask for, such as a pushed adapter's. By default the server's own.
        stops: Tokens that end a turn, besides those at which the server ends one.
        min_version: It waits for these weights, so that a restarted server never samples from its
            checkpoint. Give 0 for a server that gets no pushes.
    """

    __module__ = "shoal.rollouts"

    def __init__(
        self, url: str, model: str | None = None, *, stops: Collection[int] = (), min_version: int = 1
    ) -> None:
        self._server, self._model = Client(url), model
        self._stops, self._min_version = set(stops), min_version
        self._context = self._newest = 0
        self._has_spans = False  # whether the server says which weights sampled each token
        loop = asyncio.get_event_loop()
        loop.run_until_complete(self._wait_for_server())
        self._watcher = loop.create_task(self._watch())

    async def generate(self, requests: list[Request], cohort: str | None = None) -> list[Completion]:
        """The server makes its own batches, so a cohort only has its own cache."""
        try:
            floor = 0 if self._has_spans else await self._version()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._complete(one, cohort, floor)) for one in requests]
        except* Unavailable as errors:
            self._leave(errors.exceptions[0])
        except* Exception as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _complete(self, request: Request, cohort: str | None, floor: int) -> Completion:
        """`floor` is a version that the server had before this request."""
        tokens: list[int] = []
        log_probs: list[float] = []
        versions: list[int] = []
        while True:
            try:
                choice = await self._ask(request, self._model, cohort)
            except Paused:
                await asyncio.sleep(_WHILE_PAUSED)
                continue
            made = choice["token_ids"] or []
            if made:
                tokens += made
                log_probs += [one["logprob"] for one in choice["logprobs"]["content"]]
                versions += self._versions_in(choice) if self._has_spans else [floor] * len(made)
            if choice["finish_reason"] != "abort":
                break
            # Its owner has paused it without `mode=keep`. A new seed, since the old would repeat its draws.
            seed = None if request.seed is None else hash((request.seed, len(tokens)))
            request = request._replace(
                prompt=request.prompt + made, max_tokens=request.max_tokens - len(made), seed=seed
            )
        if not 0 < len(tokens) == len(log_probs) == len(versions):
            counts = f"{len(tokens)} tokens, {len(log_probs)} log-probabilities and {len(versions)} versions"
            raise shoal.Error(f"{self._server.name} gave {counts}")
        await self._check_version(versions[0])
        return Completion(tokens, log_probs, versions, is_truncated=choice["finish_reason"] != "stop")

    async def _ask(self, request: Request, model: str | None, cohort: str | None = None) -> Any:
        body = {
            "model": model,
            "token_ids": request.prompt,
            "sampling_params": sampling_settings(fitted(request, self._context), self._stops),
            "cache_salt": cohort or None,
        }
        return (await self._server.ask(GENERATE, body))["choices"][0]

    def _versions_in(self, choice: Any) -> list[int]:
        spans = choice["weight_versions"]
        return [self._number(span["version"]) for span in spans for _ in range(span["start"], span["end"])]

    async def _version(self) -> int:
        try:
            return self._number((await self._server.ask(VERSION))["weight_version"])
        except Missing:
            if self._min_version:
                raise
            return 0

    def _number(self, label: str) -> int:
        if label != _UNPUSHED and not label.isdecimal():
            raise shoal.Error(
                f"{self._server.name} calls its weights {label!r}, which is no number. "
                "Push them with shoal.integrations.vllm.connect()."
            )
        return 0 if label == _UNPUSHED else int(label)

    async def _check_version(self, version: int) -> None:
        if version < self._min_version:
            raise Unavailable(
                f"its weights are of version {version}, and min_version is {self._min_version}. "
                "Push with shoal.integrations.vllm.connect(model, url).push()"
            )
        if version > self._newest and self._model is None:
            # Pushes of an adapter raise the version too, and leave the base model as it was.
            for name, listed in (await self._models()).items():
                if str(listed["root"]).startswith(_PUSHED_ADAPTER):
                    raise shoal.Error(
                        f"{self._server.name} gets pushes of an adapter. Give the sampler model={name!r}"
                    )
            self._newest = version

    async def _models(self) -> dict[str, Any]:
        return {one["id"]: one for one in (await self._server.ask(MODELS, seconds=_SILENCE))["data"]}

    async def _wait_for_server(self) -> None:
        spoke_at, cause = -math.inf, ""
        while True:
            try:
                return await self._check_server()
            except Unavailable as error:
                if str(error) != cause or time.monotonic() > spoke_at + _BETWEEN_REMINDERS:
                    spoke_at, cause = time.monotonic(), str(error)
                    print(f"waiting for {self._server.name}: {cause}", file=sys.stderr, flush=True)
            except BaseException:
                await self._server.close()
                raise
            await asyncio.sleep(_BETWEEN_TRIES)

    async def _check_server(self) -> None:
        models = await self._models()
        self._context = next(iter(models.values()))["max_model_len"]
        choice = await self._ask(_PROBE, None)
        if any(one["logprob"] for one in choice["logprobs"]["content"]):
            raise shoal.Error(
                f"{self._server.name} gives log-probabilities from before the temperature and top-p, not "
                "those that it samples by. Start it with --logprobs-mode processed_logprobs."
            )
        self._has_spans = bool(choice.get("weight_versions"))
        await self._check_version(await self._version())
        if self._model and self._model not in models:  # an adapter is listed from its first push on
            raise Unavailable(f"it has no model {self._model!r}, only {', '.join(map(repr, models))}")

    async def _watch(self) -> None:
        """A request may take any time, so it cannot show that the server has frozen or its host is lost."""
        try:
            while True:
                await asyncio.sleep(_BETWEEN_CHECKS)
                await self._server.ask(HEALTH, seconds=_SILENCE)
        except Unavailable as error:
            self._leave(error)
        finally:
            await self._server.close()

    def _leave(self, cause: Exception) -> NoReturn:
        """A member that only failed its calls would be the least busy, and get them all."""
        end_member(f"lost {self._server.name}: {cause}")
