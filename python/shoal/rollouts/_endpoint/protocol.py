"""The shapes of OpenAI's requests, answers and errors."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from shoal.rollouts._episode import Message
from shoal.rollouts._messages.forms import from_json

Json: TypeAlias = dict[str, Any]

_TYPES: dict[str, tuple[type, ...]] = {
    "max_completion_tokens": (int,),
    "max_tokens": (int,),
    "messages": (list,),
    "model": (str,),
    "parallel_tool_calls": (bool,),
    "stop": (str, list),
    "stream": (bool,),
    "stream_options": (dict,),
    "tools": (list,),
}
_OVERRULED = {"seed", "temperature", "top_p"}  # the trainer counts on the run's own
_OF_NO_EFFECT = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_ONLY: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "min_p": [0],
    "modalities": [["text"]],
    "n": [1],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "top_k": [0, -1],
    "top_logprobs": [0],
}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Question(NamedTuple):
    model: str
    messages: list[Any]
    tools: list[Any] | None
    max_tokens: int | None
    stop: str | list[str]
    most_calls: int | None
    streams: bool
    streams_usage: bool


def read_question(body: bytes, template_arguments: Mapping[str, Any]) -> Question:
    try:
        fields = from_json(body)
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"the request cannot be read: {error}") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    only = _ONLY | {"chat_template_kwargs": [template_arguments]}
    for name, value in fields.items():
        _check(name, value, only)
    one_at_most = None if fields.get("parallel_tool_calls", True) else 1
    return Question(
        model=fields.get("model", "policy"),
        messages=fields.get("messages", []),
        tools=fields.get("tools"),
        max_tokens=fields.get("max_completion_tokens", fields.get("max_tokens")),
        stop=fields.get("stop", []),
        most_calls=0 if fields.get("tool_choice") == "none" else one_at_most,
        streams=fields.get("stream", False),
        streams_usage=bool(fields.get("stream_options", {}).get("include_usage")),
    )


def _check(name: str, value: Any, only: dict[str, list[Any]]) -> None:
    if name in _TYPES:
        if type(value) not in _TYPES[name] or (type(value) is int and value < 1):
            raise Refusal(400, "invalid_value", f"{name} cannot be {json.dumps(value):.80}", name)
    elif name in only:
        if value not in only[name]:
            allowed = " or ".join(map(json.dumps, only[name]))
            said = f"a policy in training cannot take {name}={json.dumps(value):.80}"
            raise Refusal(400, "unsupported_value", f"{said}. Leave it out, or pass {allowed}", name)
    elif name not in _OVERRULED and name not in _OF_NO_EFFECT:
        said = f"a policy in training has no {name!r:.80}. Leave it out"
        raise Refusal(400, "unsupported_parameter", said, name[:80])


def answer(question: Question, reply: Message, turn: int, prompt: int, sampled: int, is_cut: bool) -> Json:
    """Calls' ids follow from the turn, as some templates show them. Mistral's want nine letters or digits."""
    message: Json = {key: reply[key] for key in ("role", "content", "reasoning_content") if key in reply}
    calls = [
        call | {"id": f"c{turn:05}{at:03}", "function": _with_text_arguments(call["function"])}
        for at, call in enumerate(reply.get("tool_calls", ()))
    ]
    if calls:
        message |= {"content": reply["content"] or None, "tool_calls": calls}
    reason = "length" if is_cut else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": question.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def _with_text_arguments(function: Json) -> Json:
    return function | {"arguments": json.dumps(function["arguments"])}


def events(whole: Json, *, with_usage: bool) -> Iterator[str]:
    """An answer as a stream of server-sent events."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    [choice] = whole["choices"]
    message = dict(choice["message"])
    calls = [{"tool_calls": [call | {"index": at}]} for at, call in enumerate(message.pop("tool_calls", ()))]
    deltas = [*((delta, None) for delta in (message, *calls)), ({}, choice["finish_reason"])]
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]} for delta, reason in deltas
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
