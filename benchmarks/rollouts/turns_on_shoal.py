"""Episodes that talk to the policy in tokens, in messages, or over HTTP."""

import contextlib
import functools
import itertools
import os
import resource
from collections.abc import Callable, Iterator
from typing import Any

import shoal
from benchmarks.outcomes import Outcome
from benchmarks.rollouts import turns
from benchmarks.rollouts.workloads import CHAT_LENGTHS, TOKENIZER_VARIABLE
from shoal import rollouts

CALL = 'I will look that up.\n<tool_call>\n{"name": "look_up", "arguments": {"page": 7}}\n</tool_call>'
LOOK_UP = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Reads a page of the atlas.",
        "parameters": {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]},
    },
}


class Sampler(rollouts.Sampler):
    def __init__(self, reply: list[int], pace: float) -> None:
        self._reply, self._pace = reply, pace

    async def generate(
        self, requests: list[rollouts.Request], cohort: str | None = None
    ) -> list[rollouts.Completion]:
        return [rollouts.Completion(*await turns.sample(self._reply, self._pace))]


class InTokens:
    def __init__(
        self,
        samplers: shoal.Pool[Sampler],
        tools: shoal.Pool[turns.Tool],
        queue: shoal.Queue[Any],
        tokenizer: Any,
    ) -> None:
        self._policy = rollouts.Policy(samplers, tokenizer, max_new_tokens=1 << 20)
        self._tool, self._queue = tools.call(turns.Tool.run), queue

    async def begin(self) -> None:
        pass

    async def play(self, number: int, length: int) -> None:
        episode = functools.partial(self._episode, number, length)
        await self._queue.put(await self._policy.play(episode, turns.COPIES, seed=number))

    async def _episode(self, number: int, length: int, chat: rollouts.Chat) -> float:
        prompt = turns.PROMPT
        for turn in range(length):
            prompt = prompt + (await chat.complete(prompt)).tokens + await self._tool(turn)
        return 1.0


class InMessages(InTokens):
    async def _episode(self, number: int, length: int, chat: rollouts.Chat) -> float:
        return await self._converse(
            number, length, chat.copy, lambda messages: chat.reply(messages, [LOOK_UP])
        )

    async def _converse(self, number: int, length: int, copy: int, reply_to: Any) -> float:
        """No groups share a question, and no turns a tool's answer, so that caches flatter nothing."""
        messages = [{"role": "user", "content": f"Which rivers are on sheet {number} of the atlas?"}]
        for turn in range(length):
            reply = await reply_to(messages)
            [call] = reply["tool_calls"]
            found = f"Sheet {number}, part {copy}.{turn}, has {len(await self._tool(turn))} rivers."
            messages += [reply, {"role": "tool", "tool_call_id": call.get("id", ""), "content": found}]
        return 1.0


class OverHttp(InMessages):
    """The agent's side, a bare aiohttp client, is in this process and so is counted too."""

    async def begin(self) -> None:
        import aiohttp

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._endpoint = await rollouts.Endpoint().start()
        self._client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def __shoal_shutdown__(self) -> None:
        await self._client.close()
        await self._endpoint.close()

    async def _episode(self, number: int, length: int, chat: rollouts.Chat) -> float:
        url = f"{self._endpoint.base_url}/chat/completions"

        async def reply_to(messages: list[Any]) -> Any:
            question = {"model": "policy", "messages": messages, "tools": [LOOK_UP]}
            async with self._client.post(
                url, json=question, headers={"Authorization": f"Bearer {key}"}
            ) as got:
                return (await got.json())["choices"][0]["message"]

        with self._endpoint.admit(chat) as key:
            return await self._converse(number, length, chat.copy, reply_to)


class Taker:
    def take(self, groups: list[list[rollouts.Episode]]) -> int:
        return turns.count_turns(groups)


PLAYERS = {"tokens": InTokens, "messages": InMessages, "http": OverHttp}


def many_open(way: str) -> Outcome:
    with playing(way, _tokenizer_for(way), pace=1) as play:
        return turns.measure(lambda groups: play(groups, turns.TURNS))


def long_chats(way: str) -> Outcome:
    """As many turns for each length, with one group open at a time and nothing asleep."""
    with playing(way, _tokenizer_for(way), pace=0) as play:

        def cost(length: int) -> float:
            total = max(CHAT_LENGTHS)
            played = (play(1, length) for _ in range(total // length))
            return turns.timed(lambda: sum(played), total * turns.COPIES)[0]

        play(4 * turns.MEMBERS, turns.TURNS)
        return Outcome("ok", values=list(map(cost, CHAT_LENGTHS)))


@contextlib.contextmanager
def playing(way: str, tokenizer: Any, pace: float) -> Iterator[Callable[[int, int], int]]:
    """Gives a function that plays so many groups of so many turns, and counts those that come out."""
    player = PLAYERS[way]
    reply = [*tokenizer.encode(CALL), tokenizer.eos_token_id] if tokenizer else turns.REPLY
    with shoal.start() as cluster:
        queue = cluster.queue("groups")
        samplers = cluster.spawn(Sampler, turns.MEMBERS)(reply, pace).ready().pool()
        tools = cluster.spawn(turns.Tool, turns.MEMBERS)(pace).ready().pool()
        players = cluster.spawn(player, turns.MEMBERS)(samplers, tools, queue, tokenizer)
        players.all(player.begin)().result()
        play_one, take = players.pool().call(player.play), cluster.spawn(Taker)().one(Taker.take)
        numbers = itertools.count()

        def play(count: int, length: int) -> int:
            schedule = rollouts.Schedule[None](count)
            for number in itertools.islice(numbers, count):
                schedule.start(functools.partial(play_one, number, length))
            schedule.take()
            return take(shoal.after(queue.take(count))).result()

        yield play


def _tokenizer_for(way: str) -> Any:
    if not issubclass(PLAYERS[way], InMessages):
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(os.environ[TOKENIZER_VARIABLE])
