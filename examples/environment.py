"""Trains SmolLM2-135M to work a thermostat, in an environment class as TRL takes them.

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

# A model this small calls a tool only after it has seen that done twice.
SHOWN = {"It is 30 degrees. Make it 2 colder.": 28, "It is 5 degrees. Make it 1 warmer.": 6}
SETTINGS = "--steps=6 --prompts=4 --group=6 --max-new-tokens=64 --max-turns=2 --temperature=1 --lr=1e-5"


class Thermostat:
    """Each open episode has an instance to itself. Its other public methods are the model's tools."""

    def reset(self, now: int, change: int, **_: object) -> str:
        """It is given the row's columns. What it returns is added to the prompt's last message."""
        self.degrees, self.wanted = now, now + change
        return f"It is {now} degrees. Make it {abs(change)} {'warmer' if change > 0 else 'colder'}."

    def turn_to(self, degrees: int) -> str:
        """Sets the temperature.

        Args:
            degrees: In Celsius.
        """
        self.degrees = int(degrees)
        return f"Set to {self.degrees}."

    def get_reward(self) -> float:
        """Partial credit tells wrong settings apart."""
        return 1 / (1 + abs(self.degrees - self.wanted))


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
    rows = [{"prompt": prompt(), "now": now, "change": by} for now in range(10, 30) for by in (-2, -1, 1, 2)]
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
