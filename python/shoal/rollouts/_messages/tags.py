"""Tool calls as JSON between tags: Qwen's format, and the plain one for templates that have none."""

import json
import re

from shoal.rollouts._episode import Message
from shoal.rollouts._messages.forms import Schema, from_json, tool_call

_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_INSTRUCTION = (
    'To call a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call> and stop. The tools:'
)


def read_calls(text: str, *, is_cut: bool = False) -> tuple[str, list[Message], list[str]]:
    """The text without its calls, those calls, and what is wrong with each that stays text."""
    calls: list[Message] = []
    faults: list[str] = []

    def take(match: re.Match[str]) -> str:
        try:
            written = from_json(match[1])
            if not isinstance(written, dict) or written.keys() - {"name", "arguments", "id", "type"}:
                raise ValueError('it is not a JSON object of "name" and "arguments"')
            calls.append(tool_call(written.get("name"), written.get("arguments", {})))
        except ValueError as error:
            if match[2] or not is_cut:
                faults.append(str(error))
            return match[0]
        return ""

    # A call that the model only thinks about is none.
    thought, end, said = text.partition("</think>")
    if not end and not text.lstrip().startswith("<think>"):
        thought, said = "", text
    rest = thought + end + _CALL.sub(take, said)
    return rest.strip() if calls else text, calls, faults


def without_tool_fields(messages: list[Message], tools: list[Schema] | None) -> list[Message]:
    """The same chat in nothing but the texts of system, user and assistant."""
    plain = [as_text(message) for message in messages]
    if not tools:
        return plain
    described = "\n".join([_INSTRUCTION, *(_to_json(_described(tool)) for tool in tools)])
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{described}"}, *plain[1:]]
    return [{"role": "system", "content": described}, *plain]


def as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = [f"<tool_call>{_to_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _described(tool: Schema) -> Schema:
    function = tool.get("function", tool)
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
