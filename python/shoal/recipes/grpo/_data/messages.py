"""Checks a row's prompt, and brings messages into the form that chat templates take."""

import re
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._tables import is_missing
from shoal.recipes.grpo._data.cells import describe, structure
from shoal.recipes.grpo._data.problem import Message, Prompt

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant")}
# How the chat templates of the common families begin.
_TEMPLATE_START = re.compile(r"\s*(<s>|<bos>)?\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|<start_of_turn>|\[INST\])")


def read_prompt(value: object) -> Prompt:
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        value = structure(value)
        if isinstance(value, str):
            raise BadInput(
                "the prompt is a list of messages, written as text that is neither JSON nor Python"
            )
    prompt: Prompt
    if isinstance(value, str):
        if is_missing(value):
            raise BadInput(f"the prompt is {value.strip()}")
        prompt, texts = value, [value]
    elif isinstance(value, list):
        prompt = [_message(number, message) for number, message in enumerate(value, start=1)]
        texts = [message["content"] for message in prompt]
        if prompt and not {"user", "system"} & {message["role"] for message in prompt}:
            raise BadInput(
                f"no message of the prompt has the role 'user'; the first has {prompt[0]['role']!r}"
            )
    else:
        raise BadInput(f"the prompt must be text or a list of messages, not {describe(value)}")
    if not "".join(texts).strip():
        raise BadInput("the prompt is empty")
    return prompt


def are_messages(value: object) -> bool:
    items = structure(value)
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def looks_rendered(text: str) -> bool:
    """Whether it seems to be in some model's chat template already."""
    return bool(_TEMPLATE_START.match(text))


def _message(number: int, value: object) -> Message:
    message: dict[str, Any] = dict(value) if isinstance(value, dict) else {}
    for name, sharegpts in ("role", "from"), ("content", "value"):
        if name not in message and sharegpts in message:
            message[name] = message.pop(sharegpts)
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise BadInput(f"message {number} of the prompt holds more than text, such as an image")
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise BadInput(f"message {number} of the prompt must have a 'role' and a 'content', as text")
    role = role.strip().casefold()
    return message | {"role": _ROLES.get(role, role), "content": content}
