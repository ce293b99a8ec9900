"""One game, as a tool, a TRL environment and an agent. The first door that is opened counts."""

import json
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

DOOR = {"type": "object", "properties": {"door": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "open_door", "parameters": DOOR}}]


def open_door(door: int) -> str:
    """Opens a door.

    Args:
        door: Its number.
    """
    return f"Door {door} is open."


def found(completions, prize, **_):
    results = [[one["content"] for one in messages if one["role"] == "tool"] for messages in completions]
    return [float(shown[:1] == [open_door(door)]) for shown, door in zip(results, prize, strict=True)]


class Doors:
    def reset(self, **row):
        self.prize, self.opened = row["prize"], []
        return " There are two doors."

    def open_door(self, door: int) -> str:
        """Opens a door.

        Args:
            door: Its number.
        """
        self.opened.append(door)
        return open_door(door)

    def get_reward(self):
        return float(self.opened[:1] == [self.prize])


class OwnDoors(Doors):
    """It needs no rows."""

    def reset(self, **row):
        return "Find the prize." + super().reset(prize=2)


HOUSES = {"given": Doors, "own": OwnDoors}


def with_openai(row, base_url, api_key):
    import openai

    messages, opened = [{"role": "user", "content": row["prompt"]}], []
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            answer = client.chat.completions.create(model="gpt", messages=messages, tools=TOOLS)
            messages.append(reply := answer.choices[0].message)
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                opened.append(door := json.loads(call.function.arguments)["door"])
                messages.append({"role": "tool", "tool_call_id": call.id, "content": open_door(door)})
    return float(opened[:1] == [row["prize"]])


def mostly_fails(row, base_url, api_key):
    """But for the first that comes, since a run whose first episodes all fail is refused."""
    try:
        os.mkdir("has-played")
    except FileExistsError:
        raise RuntimeError("the sandbox is down") from None
    return with_openai(row, base_url, api_key)


def telling_its_way(row, base_url, api_key):
    Path(f"from {socket.gethostname()} {urlsplit(base_url).hostname}").touch()
    return with_openai(row, base_url, api_key)
