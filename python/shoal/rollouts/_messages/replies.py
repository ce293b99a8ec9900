"""From the tokens that the model wrote to a message."""

import bisect
import inspect
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal.rollouts._episode import Message
from shoal.rollouts._messages.codec import Codec
from shoal.rollouts._messages.forms import tool_call
from shoal.rollouts._messages.tags import read_calls
from shoal.rollouts._messages.template import Template
from shoal.rollouts._samplers.sampler import Completion


class Written(NamedTuple):
    completion: Completion  # up to the token in which a stop string ends
    text: str  # without the stop token or string
    stop: int | None  # the stop token, if it ended with one


def cut(completion: Completion, stops: Sequence[str], codec: Codec) -> Written:
    tokens = completion.tokens
    stop = None if completion.is_truncated else tokens[-1]
    text = codec.decode(tokens if stop is None else tokens[:-1])
    if not any(string in text for string in stops):
        return Written(completion, text, stop)

    def has_stopped(count: int) -> bool:
        text = codec.decode(tokens[:count])
        return any(string in text for string in stops)

    end = bisect.bisect_left(range(len(tokens)), True, key=has_stopped)
    text = codec.decode(tokens[:end])
    kept = Completion(tokens[:end], completion.log_probs[:end], completion.versions[:end], is_truncated=False)
    return Written(kept, text[: min(text.find(string) for string in stops if string in text)], None)


def read(
    written: Written, given: list[int], tools: str, template: Template, most_calls: int | None
) -> Message:
    """`given` is the end of the prompt, where the template may have begun the reply."""
    as_text = {"role": "assistant", "content": written.text}
    takes_calls = bool(tools) and most_calls != 0
    faults: list[str] = []
    if takes_calls and template.calls != "parsed":
        content, calls, faults = read_calls(written.text, is_cut=written.completion.is_truncated)
        reply: Message = as_text | {"content": content} | ({"tool_calls": calls} if calls else {})
    elif getattr(template.tokenizer, "response_template", None):
        try:
            reply = _parsed(written, given, tools, template.tokenizer)
        except Exception as error:  # whatever a template's parsers raise
            reply = as_text
            if takes_calls and not written.completion.is_truncated:
                faults = [str(error).partition("\n")[0][:200]]
    else:
        reply = as_text
    count = len(reply.get("tool_calls", ()))
    if count and not takes_calls:
        reply = as_text
    elif most_calls and count > most_calls:
        reply, faults = as_text, [f"a reply may make {most_calls} call, not {count}"]
    return reply | {"malformed_calls": faults} if faults else reply


def _parsed(written: Written, given: list[int], tools: str, tokenizer: Any) -> Message:
    typing = {}
    if tools and "tools" in inspect.signature(tokenizer.parse_response).parameters:  # since transformers 5.15
        typing["tools"] = json.loads(tools)
    response = written.text if written.stop is None else written.completion.tokens
    reply = dict(tokenizer.parse_response(response, prefix=given, **typing))
    content = reply.get("content") or ""
    if written.stop is not None:  # a response template knows only the usual one
        content = content.removesuffix(tokenizer.decode([written.stop]))
    if functions := [call["function"] for call in reply.pop("tool_calls", None) or ()]:
        reply["tool_calls"] = [tool_call(one.get("name"), one.get("arguments", {})) for one in functions]
    return reply | {"role": "assistant", "content": content}
