"""Trains SmolLM2-135M to ask a tool for what it cannot know: the room that a guest is in.

    python examples/tool_use.py
    python examples/tool_use.py --steps=2  # takes any flag of `shoal grpo`

docs/agents.md describes `--tools`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

GUESTS = """
    Adam Alice Amy Ben Beth Carl Chris Dan Diana Ed Emma Eric Frank Grace Greg Helen Henry Jack Jane Joe
    Julia Kate Ken Laura Leo Lisa Lucy Maria Mark Max Nick Oscar Paul Peter Rose Ruth Ryan Sam Sara Tim
"""
ROOMS = {guest: 101 + 17 * index for index, guest in enumerate(GUESTS.split())}
QUESTIONS = "Which room is {} in?", "I have a parcel for {}. Where do I take it?", "Where can I find {}?"
SETTINGS = "--steps=6 --prompts=4 --group=6 --max-new-tokens=80 --max-turns=2 --temperature=0.7 --lr=1e-5"


def find_room(guest: str) -> int:
    """Finds a guest's room.

    Args:
        guest: A first name.
    """
    if guest not in ROOMS:
        raise ValueError(f"No guest is called {guest}.")  # the model is shown this
    return ROOMS[guest]


def names_the_room(completions: list[list[dict[str, Any]]], room: list[int], **_: object) -> list[float]:
    """A completion has the model's messages and the tool's."""
    replies = [[one["content"] for one in messages if one["role"] == "assistant"] for messages in completions]
    return [float(str(number) in texts[-1]) for texts, number in zip(replies, room, strict=True)]


def solved(question: str, guest: str, room: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": "find_room", "arguments": {"guest": guest}}}
    return [
        {"role": "user", "content": question.format(guest)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "find_room", "content": room},
        {"role": "assistant", "content": room},
    ]


if __name__ == "__main__":
    # A model this small calls a tool only after it has seen that done twice.
    shown = solved(QUESTIONS[0], "Bob", "52") + solved(QUESTIONS[2], "Sue", "87")
    rows = [
        {"prompt": [*shown, {"role": "user", "content": question.format(guest)}], "room": room}
        for question in QUESTIONS
        for guest, room in ROOMS.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "guests.json")).write_text(json.dumps(rows))
        flags = [f"--data={data}", f"--tools={__file__}:find_room", f"--reward={__file__}:names_the_room"]
        sys.exit(
            subprocess.call([sys.executable, "-m", "shoal", "grpo", *flags, *SETTINGS.split(), *sys.argv[1:]])
        )
