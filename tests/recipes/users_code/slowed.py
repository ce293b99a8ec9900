"""A tool and a reward that are slow while the folder `slow` has a file of their name."""

import time
from pathlib import Path


def dawdle(role, seconds):
    time.sleep(seconds * Path("slow", role).exists())


def open_door(door: int) -> str:
    """Opens a door.

    Args:
        door: Its number.
    """
    dawdle("tools", 0.1)
    return f"Door {door} is open."


def nothing(completions, **_):
    dawdle("rewards", 0.25)
    return [0.0] * len(completions)
