"""A tokenizer's chat template, with what it lacks made up for: tools, or a system role."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

from shoal.rollouts._episode import Message
from shoal.rollouts._messages.forms import BadChat, Schema, tool_call
from shoal.rollouts._messages.tags import as_text, read_calls, without_tool_fields

# A chat that shows what a template does. Its words come up in none.
WORD = "Zq7Word"
ASKED: Message = {"role": "user", "content": "Zq7Asked"}
SAID: Message = {"role": "assistant", "content": WORD}
TOOL: Schema = {
    "type": "function",
    "function": {
        "name": "zq7_tool",
        "description": "Zq7Described",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}},
    },
}
_SYSTEM: Message = {"role": "system", "content": "Zq7System"}
_RESULT: Message = {"role": "tool", "name": "zq7_tool", "tool_call_id": "zq7call00", "content": "Zq7Result"}


class Template:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        if tokenizer is None:
            raise BadChat("messages need the model's tokenizer. Pass it: Policy(samplers, tokenizer)")
        name = tokenizer.name_or_path or "this model"
        if not tokenizer.chat_template:
            raise BadChat(
                f"the tokenizer of {name} has no chat template, which "
                "messages need. Use an instruction-tuned model, or set tokenizer.chat_template"
            )
        self.tokenizer, self._arguments = tokenizer, arguments
        if WORD not in self.render([ASKED, SAID, ASKED]):
            raise BadChat(
                f"the chat template of {name} leaves out a message whose content is a text, as those for "
                "images do. Set tokenizer.chat_template to one for text"
            )

    def render(
        self,
        messages: list[Message],
        tools: list[Schema] | None = None,
        then: Literal["reply", "continue", "end"] = "reply",
    ) -> str:
        has_tools = tools or any(one["role"] == "tool" or "tool_calls" in one for one in messages)
        if has_tools and self.calls == "plain":
            messages, tools = _alternating(without_tool_fields(messages, tools)), None
        elif has_tools and not self._takes_stray_results:
            messages = _without_stray_results(messages)
        if any(one["role"] == "system" and not self._takes_system[at > 0] for at, one in enumerate(messages)):
            keeps_first = self._takes_system[0]
            messages = _alternating(
                [
                    one | {"role": "user"} if one["role"] == "system" and (at or not keeps_first) else one
                    for at, one in enumerate(messages)
                ]
            )
        try:
            return self._apply(messages, tools, then)
        except Exception as error:  # a template can raise anything
            raise BadChat(f"the model's chat template refuses these messages: {error}") from error

    @functools.cached_property
    def calls(self) -> Literal["parsed", "tagged", "plain"]:
        """Whether transformers reads its tool calls, they are JSON in tags, or it gets the plain format."""
        call = tool_call(TOOL["function"]["name"], {"x": WORD})
        called = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "zq7call00"}]}
        text = self._try([ASKED, called, _RESULT], [TOOL])
        if not all(word in text for word in ("Zq7Described", WORD, "Zq7Result")):
            return "plain"
        if "tool_calls" in (getattr(self.tokenizer, "response_template", None) or {}).get("fields", ()):
            return "parsed"
        turn = text.partition(WORD)[0].rfind("<tool_call>")
        return "tagged" if call in read_calls(text[turn:].partition("Zq7Result")[0])[1] else "plain"

    @functools.cached_property
    def _takes_system(self) -> list[bool]:
        """As the first message, and as a later one that stays in its place."""
        later = self._try([ASKED, SAID, _SYSTEM, ASKED]).partition(WORD)[2]
        return [_SYSTEM["content"] in text for text in (self._try([_SYSTEM, ASKED]), later)]

    @functools.cached_property
    def _takes_stray_results(self) -> bool:
        """Those that follow no call, as the answer to a malformed one does."""
        return _RESULT["content"] in self._try([ASKED, SAID, _RESULT], [TOOL])

    def _try(self, messages: list[Message], tools: list[Schema] | None = None) -> str:
        try:
            return self._apply(messages, tools, "reply")
        except Exception:  # as Gemma's does for a system message
            return ""

    def _apply(self, messages: list[Message], tools: list[Schema] | None, then: str) -> str:
        text = self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=then == "reply",
            continue_final_message=then == "continue",
            tokenize=False,
            **self._arguments,
        )
        return str(text)


def _without_stray_results(messages: list[Message]) -> list[Message]:
    kept: list[Message] = []
    for message in messages:
        follows_call = kept and (kept[-1]["role"] == "tool" or "tool_calls" in kept[-1])
        kept.append(as_text(message) if message["role"] == "tool" and not follows_call else message)
    return kept


def _alternating(messages: list[Message]) -> list[Message]:
    """With users' messages that follow each other as one, since many templates insist on turns."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined
