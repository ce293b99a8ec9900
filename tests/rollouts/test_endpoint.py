"""The real `openai` client against an endpoint."""

import asyncio
import contextlib
import json
import os
from urllib.parse import urlsplit

import aiohttp
import openai
import psutil
import pytest
from scripted import ASKED, CALLED, END, Scripted, Stage, add, chat_tokenizer
from transformers.utils import get_json_schema

from shoal.rollouts import Endpoint, Policy

TOOLS = [get_json_schema(add)]


@pytest.fixture(scope="module")
def stage(cluster):
    return Stage(cluster.spawn(Scripted, 1)().pool(), chat_tokenizer("qwen2_5"))


def served(agent):
    """An episode whose `agent` gets an async client."""

    async def episode(chat):
        async with Endpoint() as endpoint:
            with endpoint.admit(chat) as key:
                async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=key) as client:
                    return await agent(client)

    return episode


def ask(client, **fields):
    return client.chat.completions.create(**{"model": "any", "messages": [ASKED]} | fields)


async def until(stage, method, condition):
    while not condition(await stage.samplers.call(method)()):
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("way", ["whole", "streamed", "dumped"])
def test_a_plain_clients_turns_make_one_exact_trace(stage, way):
    def agent(client):
        messages, answers = [ASKED], []
        while not answers or answers[-1].choices[0].finish_reason == "tool_calls":
            fields = {"model": "any", "messages": messages, "tools": tools}
            if way == "streamed":
                with client.chat.completions.stream(
                    **fields, stream_options={"include_usage": True}
                ) as stream:
                    answers.append(stream.get_final_completion())
            else:
                answers.append(client.chat.completions.create(**fields))
            message = answers[-1].choices[0].message
            messages.append(message.model_dump() if way == "dumped" else message)
            for call in message.tool_calls or ():
                total = add(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
        return answers

    async def in_a_thread(client):
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as plain:
            answers.extend(await asyncio.to_thread(agent, plain))

    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    answers, spelled = [], stage.encode("a") + stage.encode(f"b\n{CALLED}\n{CALLED}{END}")
    episode = stage.play(served(in_a_thread), [spelled, CALLED + END, f"Three, é{END}"])

    [trace] = episode.traces
    assert stage.sampled(episode) == [f"ab\n{CALLED}\n{CALLED}{END}{CALLED}{END}Three, é{END}"]
    assert stage.texts(episode)[0].count("<tool_response>\n3\n") == 3
    assert [answer.choices[0].message.content for answer in answers] == ["ab", None, "Three, é"]
    assert len({call.id for answer in answers for call in answer.choices[0].message.tool_calls or ()}) == 3
    assert (answers[0].usage.completion_tokens, answers[-1].usage.total_tokens) == (
        len(spelled),
        len(trace.tokens),
    )


def test_an_async_stream_stops_at_its_limit_under_the_runs_temperature(stage):
    async def agent(client):
        stream = await ask(
            client, stream=True, max_completion_tokens=2, temperature=0, top_p=0.1, n=1, user="u"
        )
        choices = [chunk.choices[0] async for chunk in stream]
        assert "".join(choice.delta.content or "" for choice in choices) == "Th"
        assert choices[-1].finish_reason == "length"
        assert (await ask(client, stop="re")).choices[0].message.content == "Th"
        assert [model.id async for model in client.models.list()] == ["policy"]

    stage.play(served(agent), [f"Three{END}"] * 2, temperature=0.6, top_p=0.9)
    assert {(request.temperature, request.top_p) for request in stage.requests()} == {(0.6, 0.9)}


def test_each_key_records_its_own_episode(stage):
    async def main():
        async def episode(chat):
            with endpoint.admit(chat) as key:
                await ask(
                    client.with_options(api_key=key), messages=[ASKED | {"content": f"I am {chat.copy}"}]
                )

        async with (
            Endpoint() as endpoint,
            openai.AsyncOpenAI(base_url=endpoint.base_url, api_key="-") as client,
        ):
            return await Policy(stage.samplers, stage.tokenizer).play(episode, 8, seed=0)

    stage.samplers.call(Scripted.say)([stage.encode(END)] * 8).result()
    said = [(episode.turns, episode.messages[0]["content"]) for episode in asyncio.run(main())]
    assert said == [(1, f"I am {copy}") for copy in range(8)]


def test_a_missing_wrong_or_expired_key_is_refused(stage):
    async def episode(chat):
        async with Endpoint() as endpoint, aiohttp.ClientSession() as session:
            with endpoint.admit(chat) as expired:
                pass
            with endpoint.admit(chat):
                for key in "wrong", expired:
                    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=key) as client:
                        with pytest.raises(openai.AuthenticationError) as refused:
                            await ask(client)
                        assert refused.value.code == "invalid_api_key"
                async with session.get(f"{endpoint.base_url}/models") as response:
                    assert response.status == 401

    assert stage.play(episode, []).turns == 0


def test_a_turn_that_is_open_when_its_key_expires_is_cancelled(stage):
    async def episode(chat):
        async with Endpoint() as endpoint:
            with endpoint.admit(chat) as key:
                client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=key)
                turn = asyncio.create_task(ask(client))
                await until(stage, Scripted.requests, len)
            async with client:
                with pytest.raises(openai.AuthenticationError):
                    await turn
            await until(stage, Scripted.cancelled, bool)

    assert stage.play(episode, [None]).turns == 0


def test_what_cannot_be_honoured_is_refused_by_name(stage):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    cases = [
        ({"n": 2}, "cannot take n=2. Leave it out, or pass 1"),
        ({"response_format": {"type": "json_object"}}, "cannot take response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, 'or pass "auto" or "none"'),
        ({"logprobs": True}, "cannot take logprobs"),
        ({"frequency_penalty": 0.5}, "cannot take frequency_penalty"),
        ({"reasoning_effort": "high"}, "has no 'reasoning_effort'"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "chat_template_kwargs"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"stream_options": True}, "stream_options cannot be true"),
        ({"stop": [3]}, "stop is a text"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user", "content": [image]}]}, "only text"),
        ({"tools": [{"type": "custom", "custom": {"name": "shell"}}]}, "a tool is"),
    ]

    async def agent(client):
        for fields, said in cases:
            with pytest.raises(openai.BadRequestError, match=said):
                await ask(client, **fields)
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {client.api_key}"}) as session:
            for body in b"{", b"[]", b"\xff":
                async with session.post(f"{client.base_url}chat/completions", data=body) as response:
                    assert (response.status, (await response.json())["error"]["code"]) == (
                        400,
                        "invalid_json",
                    )
        with pytest.raises(openai.NotFoundError, match=r'set_default_openai_api\("chat_completions"\)'):
            await client.responses.create(model="any", input="Hello")
        with pytest.raises(openai.NotFoundError, match="no POST /v1/embeddings"):
            await client.embeddings.create(model="any", input="Hello")

    assert stage.play(served(agent), []).turns == 0


@pytest.mark.parametrize(
    ("fields", "malformed"), [({"tool_choice": "none"}, 0), ({"parallel_tool_calls": False}, 1)]
)
def test_calls_that_the_request_rules_out_stay_text(stage, fields, malformed):
    async def agent(client):
        message = (await ask(client, tools=TOOLS, **fields)).choices[0].message
        assert (message.content, message.tool_calls) == (CALLED * 2, None)

    assert stage.play(served(agent), [CALLED * 2 + END]).counts["malformed_calls"] == malformed


@pytest.mark.parametrize("size", [5000, 17 << 20])
def test_a_huge_tool_output_is_context_length_exceeded_and_ends_the_episode_as_overflow(stage, size):
    async def agent(client):
        reply = (await ask(client, tools=TOOLS)).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "x" * size}
        with pytest.raises(openai.BadRequestError) as refused:
            await ask(client, tools=TOOLS, messages=[ASKED, reply, result])
        assert refused.value.code == "context_length_exceeded"
        raise refused.value

    episode = stage.play(served(agent), [CALLED + END])
    assert (episode.ending, episode.turns) == ("overflow", 1)


@contextlib.asynccontextmanager
async def relay(client, drop):
    """A client whose first connection breaks once `drop(the endpoint's reader)` is done."""
    target, served = urlsplit(str(client.base_url)), []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def serve(reader, writer):
        served.append(asyncio.current_task())
        answers, onward = await asyncio.open_connection(target.hostname, target.port)
        back = drop(answers) if len(served) == 1 else pump(answers, writer)
        ways = [asyncio.create_task(pump(reader, onward)), asyncio.create_task(back)]
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        for way, end in zip(ways, (onward, writer), strict=True):
            way.cancel()
            end.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key=client.api_key) as relayed:
            yield relayed
        await asyncio.gather(*served)
        assert len(served) == 2


@pytest.mark.parametrize("when", ["while it is sampled", "with the answer on its way"])
def test_a_retry_after_a_dropped_connection_trains_only_the_turn_that_the_agent_got(stage, when):
    is_early = when == "while it is sampled"

    async def drop(answers):
        await (until(stage, Scripted.requests, len) if is_early else answers.read(1))

    async def agent(client):
        async with relay(client, drop) as relayed:
            assert (await ask(relayed)).choices[0].message.content == "One"
        await until(stage, Scripted.cancelled, lambda count: count == is_early)

    episode = stage.play(served(agent), [None] * is_early + [f"One{END}", f"Two{END}"], max_turns=1)
    assert stage.sampled(episode) == [f"One{END}"]


def test_the_same_question_twice_is_two_turns(stage):
    async def agent(client):
        assert [(await ask(client)).choices[0].message.content for _ in "12"] == ["One", "Two"]

    assert stage.sampled(stage.play(served(agent), [f"One{END}", f"Two{END}"])) == [f"One{END}", f"Two{END}"]


def test_the_samplers_failure_reaches_the_agent_once_and_then_the_trainer(stage):
    async def agent(client):
        with pytest.raises(openai.InternalServerError, match="the policy failed"):
            await ask(client)

    with pytest.raises(Exception, match="'NoneType' object is not callable"):
        stage.play(served(agent), [])
    assert len(stage.requests()) == 1


def test_it_listens_on_loopback_only_and_until_it_is_closed():
    def listening():
        return {one.laddr for one in psutil.Process(os.getpid()).net_connections() if one.status == "LISTEN"}

    async def main():
        before = listening()
        async with Endpoint() as endpoint:
            assert listening() - before == {("127.0.0.1", urlsplit(endpoint.base_url).port)}
        assert listening() == before
        with pytest.raises(RuntimeError, match="not serving"):
            _ = endpoint.base_url

    asyncio.run(main())


@pytest.mark.parametrize("host", ["", "0.0.0.0", "0", "::", "::ffff:0.0.0.0"])
def test_a_wildcard_is_refused(host):
    with pytest.raises(ValueError, match="listens on one address"):
        Endpoint(host)
