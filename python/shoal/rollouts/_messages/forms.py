"""Messages and tools in transformers' form, from that or OpenAI's."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from shoal.rollouts._episode import Message

Tool: TypeAlias = Mapping[str, Any] | Callable[..., Any]
Schema: TypeAlias = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_NOTES = {"malformed_calls", "tokens", "versions"}  # Shoal's own keys, which no template may see
_schemas: WeakKeyDictionary[Any, Schema] = WeakKeyDictionary()


class BadChat(ValueError):
    """The messages or tools cannot be given to the model."""


def tool_call(name: Any, arguments: Any) -> Message:
    """Raises `ValueError` unless they make one. The arguments may be a JSON text."""
    if not isinstance(name, str) or not name:
        raise ValueError('it has no "name"')
    if isinstance(arguments, str):
        arguments = from_json(arguments or "{}")
    if not isinstance(arguments, dict):
        raise ValueError('its "arguments" are not a JSON object')
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def from_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no number")


def normal_messages(messages: Sequence[Any], known: Sequence[Message] = ()) -> list[Message]:
    """New dicts, each with a known role and a text as its content, for all but the first, `known` ones."""
    if not isinstance(messages, list | tuple) or not messages:
        raise BadChat(f"messages must be a list of at least one message, not {messages!r:.80}")
    normal: list[Message] = []
    names: dict[str, str] = {}
    for index, given in enumerate(messages[len(known) :], len(known)):
        try:
            normal.append(message := _normal(given))
        except ValueError as error:
            raise BadChat(f"messages[{index}]: {error}") from None
        for call in message.get("tool_calls", ()):
            if "id" in call:
                names[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and "name" not in message:
            id_ = str(message.get("tool_call_id", ""))
            if id_ and (name := names.get(id_) or _name_of_call(id_, known)):
                message["name"] = name
    return normal


def _name_of_call(id_: str, messages: Sequence[Message]) -> str | None:
    calls = (call for message in reversed(messages) for call in reversed(message.get("tool_calls", ())))
    return next((call["function"]["name"] for call in calls if call.get("id") == id_), None)


def _normal(given: Any) -> Message:
    message = {key: value for key, value in _fields(given).items() if value is not None and key not in _NOTES}
    if not (role := _ROLES.get(str(message.get("role")))):
        raise ValueError(f"its role is {message.get('role')!r:.40}, and not one of {', '.join(_ROLES)}")
    message["role"], message["content"] = role, _text(message.get("content", ""))
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise ValueError("tool_calls are a list in an assistant's message")
        message["tool_calls"] = [_normal_call(call) for call in calls]
    return message


def _fields(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "model_dump"):  # the OpenAI SDK's objects
        value = value.model_dump()
    if not isinstance(value, dict | Mapping):
        raise ValueError(f"expected a dict, not {value!r:.80}")
    return value


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f"its content is a text or a list of text parts, not {content!r:.80}")
    parts = [_fields(part) for part in content]
    for part in parts:
        if part.get("type", "text") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"the policy reads only text, not a part of type {part.get('type')!r:.40}")
    return "\n".join(part["text"] for part in parts)


def _normal_call(given: Any) -> Message:
    given = _fields(given)
    function = _fields(given.get("function", given))
    try:
        call = tool_call(function.get("name"), function.get("arguments") or {})
    except ValueError as error:
        raise ValueError(f"a tool call cannot be read: {error}") from None
    return call | {"id": str(given["id"])} if given.get("id") else call


def echoes(message: Message, earlier: Message) -> bool:
    """Whether it is `earlier` again, but for what clients add, trim and drop."""
    if message["role"] != earlier["role"]:
        return False
    if message["role"] != "assistant":
        return bool(message["content"] == earlier["content"] and message.get("name") == earlier.get("name"))
    return (
        message["content"].strip() == earlier["content"].strip()
        and _functions(message) == _functions(earlier)
        and (message.get("reasoning_content") or None) in (None, earlier.get("reasoning_content"))
    )


def _functions(message: Message) -> list[Message]:
    return [call["function"] for call in message.get("tool_calls", ())]


def normal_tools(tools: Sequence[Tool] | None) -> str:
    """Their schemas as one JSON text, which can be a key and cannot change. It is empty for no tools."""
    if tools is not None and not isinstance(tools, list | tuple):
        raise BadChat(f"tools must be a list of functions or JSON schemas, not {tools!r:.80}")
    return json.dumps([_schema(tool) for tool in tools]) if tools else ""


def _schema(tool: Any) -> Schema:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        function = getattr(tool, "__func__", tool)
        if function not in _schemas:
            from transformers.utils.chat_template_utils import get_json_schema

            _schemas[function] = get_json_schema(tool)
        return _schemas[function]
    described = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(described, Mapping) or not isinstance(described.get("name"), str):
        raise BadChat(f'a tool is a typed function, or a JSON schema with a "name", not {tool!r:.80}')
    return dict(tool)
