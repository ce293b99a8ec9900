"""The run's environment and reward. Each episode that starts leaves a line."""

import random
import time
from pathlib import Path

STARTS = Path(__file__).with_name("starts")


class Game:
    def reset(self, number, **_):
        with STARTS.open("a") as starts:
            starts.write(f"{number}\n")
        self.seconds = 0.3 if number % 8 == 0 else 0.03

    def open_door(self, door: int) -> str:
        """Opens a door.

        Args:
            door: Its number.
        """
        time.sleep(self.seconds * random.random())
        return "It is open."


def noise(completions, **_):
    """So that every step has a gradient, and the model goes on calling its tool."""
    return [random.random() for _ in completions]
