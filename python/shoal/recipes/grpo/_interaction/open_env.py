"""`--environment URL`: a session on an OpenEnv server for each episode."""

import asyncio
import contextlib
import functools
import json
import math
import time
import types
import zlib
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import httpx
from openenv.core import GenericEnvClient
from openenv.core.env_server.mcp_types import CallToolAction, ListToolsAction
from websockets.exceptions import ConnectionClosed

from shoal import rollouts
from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes.grpo._data.problem import NO_PROMPT, Problem, Schema
from shoal.recipes.grpo._interaction.conversation import Call, converse, in_order
from shoal.recipes.grpo._interaction.interaction import EpisodeFailed, Interaction, Outcome
from shoal.recipes.grpo._interaction.result import Failure, Text
from shoal.recipes.grpo._interaction.tool_pool import ToolPool
from shoal.recipes.grpo._interaction.tools import Tools
from shoal.recipes.grpo._options import Options

_STEP = "step"  # the one tool of a server that lists none. OpenEnv lets no other have this name.
_FULL = "(code: CAPACITY_REACHED)"
_PAUSES = 0.02, 1.0  # the first and the longest, in seconds, between tries at a full server


class OpenEnv(Interaction):
    def __init__(self, pool: ToolPool | None, options: Options) -> None:
        super().__init__(pool)
        self._tools = Tools(pool) if pool else None
        self._server = _Server(options)

    async def _play(self, chat: rollouts.Chat, problem: Problem) -> Outcome:
        names = {tool["function"]["name"] for tool in problem.tools or ()}

        async def run(call: Call) -> Text | Failure:
            if self._tools and call.name in self._tools.is_async:
                return await self._tools.run(chat, call)
            return await session.step(call) if call.name in names else Failure.unknown(call.name)

        try:
            async with contextlib.AsyncExitStack() as stack:
                with chat.waiting():
                    session = await stack.enter_async_context(self._server.session())
                observation = await session.reset(problem)
                messages = await converse(chat, problem, in_order(run), observation, lambda: session.is_over)
        except (OSError, ConnectionClosed, RuntimeError) as error:
            raise EpisodeFailed(f"its session on {self._server.url} failed: {error!r:.500}") from None
        state = {"reward": session.reward, "done": session.done, "observation": session.observation}
        copy = functools.partial(types.SimpleNamespace, **state)
        return Outcome(session.reward, copy, messages, observation)


async def try_server(options: Options, first: Problem) -> tuple[list[Schema], str]:
    """Its tools, and what it says when it is reset for this row."""
    server = _Server(options)
    try:
        async with server.session() as session:
            said = await asyncio.wait_for(session.reset(first), options.episode_timeout)
            return await session.listed_tools() or [await _step_tool(server.url)], said
    except (OSError, ConnectionClosed, RuntimeError, httpx.HTTPError, ValueError, KeyError) as error:
        cause = str(error) or type(error).__name__
        raise BadInput(f"--environment: cannot use {server.url} as an OpenEnv server: {cause}") from None


class _Client(GenericEnvClient):  # type: ignore[misc]
    async def _ensure_connected(self) -> None:
        """OpenEnv would connect anew, and the episode would go on unawares in another environment."""


class _Session:
    def __init__(self, client: _Client, options: Options) -> None:
        self._client, self._options = client, options
        self.reward, self.done, self.observation = 0.0, False, dict[str, Any]()
        self.is_over = False

    async def reset(self, problem: Problem) -> str:
        """The server passes on those of the row's columns that the environment's `reset` takes."""
        row = json.dumps(problem.row, default=str)
        seed = {"seed": zlib.crc32(row.encode())}  # so that a group's episodes have one problem
        result = await self._client.reset(**seed | json.loads(row))
        self.observation = result.observation
        said = _described(result.observation)
        return f"\n\n{said}" if said and problem.prompt != NO_PROMPT else said

    async def step(self, call: Call) -> Text | Failure:
        if self.is_over:
            return Failure.saying("The episode is over.")
        is_plain, seconds = call.name == _STEP, self._options.tool_timeout
        action = call.arguments if is_plain else CallToolAction(tool_name=call.name, arguments=call.arguments)
        try:
            result = await asyncio.wait_for(self._client.step(action), seconds)
        except TimeoutError:
            self.is_over = True  # the client has closed the session
            return Failure.timeout(seconds, f"the server gave no answer in {seconds:g} s")
        except RuntimeError as error:  # the server's answer to a bad action
            return Failure.saying(str(error))
        self.reward += result.reward or 0.0
        if not math.isfinite(self.reward):
            raise RuntimeError(f"the server gave the reward {result.reward}")
        self.observation, self.done, self.is_over = result.observation, result.done, result.done
        if not is_plain and (error_ := result.observation.get("error")):
            return Failure.saying(str(error_.get("message") if isinstance(error_, dict) else error_))
        value = _described(result.observation) if is_plain else _returned(result.observation)
        try:
            return Text.of(value, self._options.max_new_tokens)
        except ValueError as error:
            return Failure.saying(str(error))

    async def listed_tools(self) -> list[Schema]:
        try:
            listed = (await self._client.step(ListToolsAction())).observation.get("tools") or []
        except RuntimeError:  # it is no action of this server's
            return []
        return [_tool(one["name"], one["description"], one["input_schema"]) for one in listed]


class _Server:
    def __init__(self, options: Options) -> None:
        self.url, self._options = str(options.server), options
        self._line = asyncio.Lock()  # so that a full server hears from only one of those that wait
        self._open, self._has_warned = 0, False

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[_Session]:
        client = (None if self._line.locked() else await self._connected()) or await self._when_free()
        self._open += 1
        try:
            yield _Session(client, self._options)
        finally:
            self._open -= 1
            await client.close()

    async def _when_free(self) -> _Client:
        async with self._line:
            pause, since = _PAUSES[0], time.monotonic()
            while not (client := await self._connected()):
                if self._open:
                    self._warn_once()
                    since = time.monotonic()
                elif (waited := time.monotonic() - since) > self._options.episode_timeout:
                    raise RuntimeError(f"others have held all its sessions for {waited:.0f} s")
                elif waited > 10:
                    self._warn_once()
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _PAUSES[1])
            return client

    def _warn_once(self) -> None:
        if not self._has_warned:
            warn(f"{self.url} has no free session, so episodes wait for one. Raise its max_concurrent_envs")
        self._has_warned = True

    async def _connected(self) -> _Client | None:
        """None if the server is full, which it says only in its first answer."""
        client = _Client(self.url, message_timeout_s=self._options.episode_timeout)
        try:
            await client.connect()
            await client.state()
        except BaseException as error:
            # An environment may have no state before it is reset, and has a session all the same.
            if isinstance(error, RuntimeError) and "EXECUTION_ERROR" in str(error):
                return client
            await client.close()
            if isinstance(error, RuntimeError) and str(error).endswith(_FULL):
                return None
            raise
        return client


async def _step_tool(url: str) -> Schema:
    parts = urlsplit(url.rstrip("/") + "/schema")
    is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    async with httpx.AsyncClient(trust_env=not is_local, timeout=30) as http:
        answer = await http.get(parts._replace(scheme=parts.scheme.replace("ws", "http")).geturl())
    action = answer.raise_for_status().json()["action"]
    action.get("properties", {}).pop("metadata", None)  # which every action has, and no model needs
    description = action.pop("description", "Take an action in the environment.")
    return _tool(_STEP, description, action)


def _tool(name: str, description: str, parameters: dict[str, Any]) -> Schema:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _described(observation: dict[str, Any]) -> str:
    """Without its metadata, which is for the record and may give the answer away."""
    shown = {name: value for name, value in observation.items() if name != "metadata" and value is not None}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return json.dumps(shown, ensure_ascii=False) if shown else ""


def _returned(observation: dict[str, Any]) -> Any:
    """By an MCP tool."""
    if "result" not in observation:
        return _described(observation)
    result = observation["result"]
    return result["content"] or "" if isinstance(result, dict) and "content" in result else result
