"""Each is refused."""

import os

from doors import Doors


def no_hints(door):
    """Opens a door.

    Args:
        door: Its number.
    """


def no_docstring(door: int):
    pass


def no_args(door: int):
    """Opens a door."""


class NoReset:
    def get_reward(self):
        return 0


class NoReward:
    def reset(self, **row):
        pass


class NeedsArgument(Doors):
    def __init__(self, size):
        pass


class Helper(Doors):
    def tidy(self, everything):
        pass


class OtherColumn(Doors):
    def reset(self, level, **row):
        pass


class Crashes(Doors):
    def reset(self, **row):
        os._exit(7)


def no_key(row, base_url):
    pass
