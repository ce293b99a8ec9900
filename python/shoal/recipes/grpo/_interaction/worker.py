"""The tool pool's actor, in which the user's tools, environments and agents run."""

import asyncio
import functools
import inspect
import math
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from shoal.recipes.grpo._interaction.gate import Gate
from shoal.recipes.grpo._interaction.open_files import allow_many_open_files
from shoal.recipes.grpo._interaction.result import Failure, Text
from shoal.recipes.grpo._interaction.runner import Runner, attempt, is_async
from shoal.recipes.grpo._interaction.snapshot import snapshot
from shoal.recipes.grpo._interaction.user_code import Function, UserCode
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.reward_files import digests

_AFTER_A_DEADLINE = 5  # seconds, by which the pool has killed a frozen worker that was in a tool's call


@dataclass
class _Place:
    """Where one episode's environment or agent runs, or one async call."""

    runner: Runner
    tools: dict[str, Function] = field(repr=False)
    environment: Any = None
    name: str | None = None  # of the environment


class ToolWorker:
    """What the user's code raises comes back as a `Failure`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        allow_many_open_files()
        known = set(sys.modules)
        self._code = UserCode(options)
        self._sources = digests([one for _, one in options.named_code], sys.modules.keys() - known)
        longest_freeze = options.tool_timeout + _AFTER_A_DEADLINE
        if options.agent:  # before the episodes of the agents beside it time out
            longest_freeze = min(longest_freeze, max(options.episode_timeout / 2, 1))
        self._gate = Gate(longest_freeze)
        self._places: dict[str, _Place] = {}
        self._idle: dict[str | None, list[_Place]] = defaultdict(list)  # with environments, to be reset
        # For a plain function that returns a coroutine. Clients and locks get bound to its one loop.
        self._own_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    async def sources(self) -> dict[str, str]:
        return self._sources

    async def functions(self) -> dict[str, bool]:
        return {name: is_async(function) for name, function in self._code.functions.items()}

    def call(self, name: str, arguments: dict[str, Any]) -> Text | Failure:
        """On the main thread, where it may use signals, and the pool kills it at its deadline."""

        def value() -> Any:
            result = self._code.functions[name](**arguments)
            return self._own_loop.run(result) if inspect.iscoroutine(result) else result

        return self._shown(attempt(value))

    async def hold(self, key: str, crowd: int | None) -> AsyncIterator[None]:
        """A place for as long as the stream is open, so that its reader's death frees it too."""
        async with self._gate.entered(crowd):
            self._places[key] = _Place(Runner(self._gate), self._code.functions)
            try:
                yield
                await asyncio.Event().wait()
            finally:
                if place := self._places.pop(key, None):
                    place.runner.close()

    async def call_async(self, key: str, name: str, arguments: dict[str, Any]) -> Text | Failure:
        place = self._places[key]
        if name not in place.tools:
            return Failure.unknown(name)
        return self._shown(await place.runner.run(name, functools.partial(place.tools[name], **arguments)))

    async def reset(self, key: str, row: dict[str, Any]) -> str | Failure:
        """Gives what the environment first says."""
        name, arguments = self._code.choice_in(row)
        if self._idle[name]:
            self._places[key] = self._idle[name].pop()
        place = self._places[key]
        if place.environment is None:
            made = await place.runner.run("the environment's constructor", self._code.factories[name])
            if isinstance(made, Failure):
                return made
            place.environment, place.name, place.tools = made, name, self._code.tools_of(made)
        said = await place.runner.run("reset", functools.partial(place.environment.reset, **arguments))
        return observation_in(said, self._options)

    async def finish(
        self, key: str, is_copied: bool
    ) -> tuple[float | None, Callable[[], Any] | None] | Failure:
        """Gives the environment's reward and its copy. It then serves another episode."""
        place, reward, copy = self._places[key], None, None
        if get_reward := getattr(place.environment, "get_reward", None):
            reward = _as_reward(await place.runner.run("get_reward", get_reward))
        if isinstance(reward, Failure):
            return reward
        if is_copied:
            copy = snapshot(place.environment, str(self._options.environment))
        if not place.runner.is_spoilt:
            self._idle[place.name].append(self._places.pop(key))
        return reward, copy

    async def run_agent(
        self, key: str, row: dict[str, Any], url: str, api_key: str
    ) -> float | Failure | None:
        assert self._code.agent
        _bypass_proxies(str(urlsplit(url).hostname))
        agent = functools.partial(self._code.agent, row, url, api_key)
        return _as_reward(await self._places[key].runner.run(str(self._options.agent), agent))

    def _shown(self, value: Any) -> Text | Failure:
        return _text_of(value, self._options.max_new_tokens)


def observation_in(said: Any, options: Options) -> str | Failure:
    """Of what `reset` gave."""
    if not isinstance(said, str | list | Failure | None):
        return Failure.saying(f"reset returned {said!r:.80}, not text or None")
    # A prompt is bounded by the context, which is refused when it is too long.
    text = _text_of(said or "", options.max_context or 1 << 20)
    return text if isinstance(text, Failure) else text.content


def _text_of(value: Any, tokens: int) -> Text | Failure:
    return value if isinstance(value, Failure) else attempt(lambda: Text.of(value, tokens))


def _as_reward(value: Any) -> float | Failure | None:
    if value is None or isinstance(value, Failure):
        return value
    number = None if isinstance(value, str | bytes) else attempt(lambda: float(value))
    if isinstance(number, float) and math.isfinite(number):
        return number
    return Failure.saying(f"it returned {value!r:.80}, not a finite number")


@functools.cache
def _bypass_proxies(host: str) -> None:
    """An HTTP client would send the policy's requests, and their key, to the proxy in its variables."""
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if others != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{others},{host}" if others else host
