"""The tokens that the model is given: a whole chat's, or only those between two of its turns."""

import functools
import json
from collections.abc import Sequence
from typing import Any, Literal

from shoal.rollouts._episode import Message
from shoal.rollouts._messages.codec import Codec, Guard
from shoal.rollouts._messages.forms import Tool, normal_messages, normal_tools
from shoal.rollouts._messages.template import ASKED, SAID, TOOL, WORD, Template


class Prompts:
    """Its `tools` are as `normal_tools` gives them. Where there is no `room`, in tokens, it may give None."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self.template = Template(tokenizer, arguments)
        self.codec = Codec(tokenizer)
        added = {id_: one for id_, one in tokenizer.added_tokens_decoder.items() if one.content.strip()}
        # Not every token that parts turns is marked as special, as DeepSeek's are not.
        turns = self.template.render([ASKED, SAID, ASKED], then="end").partition(WORD)[2]
        parting = {id_: one.content for id_, one in added.items() if one.special or one.content in turns}
        source = str(tokenizer.chat_template)
        written = [one.content for one in added.values() if one.content in source]
        self._guards = {"user": Guard(parting.values()), "tool": Guard([*parting.values(), *written])}

        self._first = functools.lru_cache(maxsize=64)(self._first_uncached)  # for a group's copies
        self._ending = functools.lru_cache(maxsize=256)(self._ending_uncached)
        # What closes a reply. Under GLM's template nothing does: the next role's token ends it.
        closes = any(token in parting for token in self._ending(json.dumps(SAID), False))
        self._closer = next((one for one in self.codec.encode(turns) if closes and one in parting), None)

    def first(self, messages: list[Message], tools: str, room: int | None) -> list[int] | None:
        if room is not None and self._cannot_fit(messages, room):
            return None
        return list(self._first(json.dumps(messages, default=str), tools))

    def between(
        self, reply: Message, stop: int | None, added: list[Message], tools: str, room: int
    ) -> list[int] | None:
        """What follows a reply that ended with the token `stop`, or was cut off, up to the next reply.

        The template renders a stand-in for the reply, and all up to that one's end is left out. So the cost
        does not grow with the chat, and it does not matter what the template would do to earlier turns.
        """
        if self._cannot_fit(added, room):
            return None
        stand_in = self._stand_in(reply)
        chat = [ASKED, stand_in, *self._guarded(added)]
        text = self.template.render(chat, [TOOL] if tools else None, _then(added))
        words = len(stand_in.get("tool_calls", ())) or 1
        tokens = self.codec.encode_within(text.split(WORD, words)[-1])
        ending = self._ending(json.dumps(stand_in), bool(tools))
        # So many of them belong to the stand-in, whatever follows it.
        own = next((at for at, one in enumerate(ending) if tokens[at : at + 1] != [one]), len(ending))
        has_calls = "tool_calls" in stand_in
        for at, token in enumerate(tokens[: own + 1]):
            if token in (stop, self._closer):  # any stop token does for the template's own
                return tokens[at + 1 :] if stop is not None else tokens[at if has_calls else 0 :]
        return tokens[own if has_calls else 0 :]

    def _first_uncached(self, chat: str, tools: str) -> tuple[int, ...]:
        messages, schemas = self._guarded(json.loads(chat)), json.loads(tools) if tools else None
        return tuple(self.codec.encode(self.template.render(messages, schemas, _then(messages))))

    def _stand_in(self, reply: Message) -> Message:
        """With the reply's calls, since some templates name them again with their results."""
        if "tool_calls" not in reply or self.template.calls == "plain":
            return SAID
        calls = [
            call | {"function": call["function"] | {"arguments": {"x": WORD}}} for call in reply["tool_calls"]
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _ending_uncached(self, stand_in: str, has_tools: bool) -> list[int]:
        """What the template writes after the last word of a chat that ends with it."""
        text = self.template.render([ASKED, json.loads(stand_in)], [TOOL] if has_tools else None, "end")
        return self.codec.encode_within(text.rpartition(WORD)[2])

    def _guarded(self, messages: list[Message]) -> list[Message]:
        return [
            one | {"content": guard(one["content"])} if (guard := self._guards.get(one["role"])) else one
            for one in messages
        ]

    def _cannot_fit(self, messages: list[Message], room: int) -> bool:
        # Templates may drop parts of an assistant's message.
        return self.codec.surely_exceeds(
            "\n".join(m["content"] for m in messages if m["role"] != "assistant"), room
        )


def _then(messages: list[Message]) -> Literal["continue", "reply"]:
    """A last message of the assistant's is the beginning of the reply."""
    is_begun = messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return "continue" if is_begun else "reply"


def render(
    tokenizer: Any, messages: Sequence[Any], tools: Sequence[Tool] | None = None, **arguments: Any
) -> list[int]:
    """The tokens that `Chat.reply` gives the model in an episode's first turn.

    Args:
        arguments: For the chat template, as a policy's `template_arguments`.
    """
    templates = [getattr(tokenizer, name, None) for name in ("chat_template", "response_template")]
    prompts = _prompts_of(tokenizer, json.dumps(arguments), str(templates))
    return prompts.first(normal_messages(messages), normal_tools(tools), None) or []


@functools.lru_cache(maxsize=2)
def _prompts_of(tokenizer: Any, arguments: str, _templates: str) -> Prompts:
    """Trying a template out costs more than a prompt, and a data set has many."""
    return Prompts(tokenizer, json.loads(arguments))


render.__module__ = "shoal.rollouts"
