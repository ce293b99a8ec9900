"""Teaches SmolLM2-135M to work a thermostat, in an environment class as TRL takes them.

    python examples/environment.py
    python examples/environment.py --steps=2  # takes any flag of `shoal grpo`

The reward goes by the state that the model leaves behind, whatever it says. docs/agents.md describes
`--environment`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

WISHES = (
    "It is {now} degrees. Make it {wanted}.",
    "I want {wanted} degrees, not {now}.",
    "Go from {now} degrees to {wanted}, please.",
)
# A model this small calls a tool only after it has seen that done twice.
SHOWN = {"It is 30 degrees. Make it 12.": 12, "Go from 9 degrees to 27, please.": 27}
SETTINGS = "--steps=6 --prompts=4 --group=6 --max-new-tokens=64 --max-turns=2 --temperature=0.7 --lr=1e-5"


class Thermostat:
    """Each open episode has an instance to itself. Its other public methods are the model's tools."""

    def reset(self, now: int, wanted: int, wish: str, **_: object) -> str:
        """It is given the row's columns. What it returns is added to the prompt's last message."""
        self.degrees, self.wanted = now, wanted
        return wish.format(now=now, wanted=wanted)

    def turn_to(self, degrees: int) -> str:
        """Sets the temperature.

        Args:
            degrees: In Celsius.
        """
        self.degrees = int(degrees)
        return f"Set to {self.degrees}."

    def get_reward(self) -> float:
        return float(self.degrees == self.wanted)


def prompt() -> list[object]:
    messages: list[object] = []
    for wish, degrees in SHOWN.items():
        call = {"function": {"name": "turn_to", "arguments": {"degrees": degrees}}}
        messages += [
            {"role": "user", "content": f"Thermostat: {wish}"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "turn_to", "content": f"Set to {degrees}."},
            {"role": "assistant", "content": "Done."},
        ]
    return [*messages, {"role": "user", "content": "Thermostat: "}]


if __name__ == "__main__":
    pairs = [(now, wanted) for now in range(15, 26) for wanted in range(15, 26) if now != wanted]
    rows = [
        {"prompt": prompt(), "now": now, "wanted": to, "wish": wish} for now, to in pairs for wish in WISHES
    ]
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "wishes.json")).write_text(json.dumps(rows))
        command = [
            sys.executable,
            "-m",
            "shoal",
            "grpo",
            f"--data={data}",
            f"--environment={__file__}:Thermostat",
        ]
        sys.exit(subprocess.call(command + SETTINGS.split() + sys.argv[1:]))
