"""Containers with state of their own, for workers to import."""

from collections import UserDict, defaultdict

import numpy as np
from data_actors import Pair


class Tempered(dict):
    """It has a setting, and a count that follows from its rows."""

    def __init__(self, columns, temperature=1.0):
        super().__init__(columns)
        self.temperature = temperature
        self.count = len(self["x"])


class TemperedUserDict(UserDict):
    def __init__(self, columns, temperature=1.0):
        super().__init__(columns)
        self.temperature = temperature


class TemperedDefaultDict(defaultdict):
    temperature = 1.0


class TemperedList(list):
    __slots__ = ("temperature",)

    def __init__(self, items, temperature=1.0):
        super().__init__(items)
        self.temperature = temperature


class TemperedPair(Pair):
    temperature = 1.0


class TemperedArray(np.ndarray):
    def __array_finalize__(self, source):
        self.temperature = getattr(source, "temperature", 1.0)


class TemperedMaskedArray(np.ma.MaskedArray):
    temperature = 1.0


class Dotted(dict):
    def __init__(self, columns):
        super().__init__(columns)
        self.__dict__ = self


class Doubled(dict):
    def __init__(self, columns):
        super().__init__({name: [2 * value for value in column] for name, column in columns.items()})


class Spread(list):
    def __init__(self, *items):
        super().__init__(items)


class Settings:
    """It has no ==."""

    def __init__(self, seed):
        self.seed = seed
