"""SLURM's short forms for lists of nodes and of counts, and for times."""

import itertools
import math
import re

from shoal._errors import Error

_NAME = r"(?:[^\s,\[\]]|\[[^\[\]]*\])+"


def node_names(text: str) -> list[str]:
    """As in "login,rack[1-2]-gpu[08-10,12]"."""
    if not re.fullmatch(rf"{_NAME}(?:,{_NAME})*", text):
        raise Error(
            f"cannot read SLURM's node list {text!r}: it has an empty name, a space or a stray bracket"
        )
    names: list[str] = []
    for pattern in re.findall(_NAME, text):
        pieces = re.split(r"[\[\]]", pattern)
        choices = [_numbers(piece, text) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        names += map("".join, itertools.product(*choices))
    return names


def cpu_counts(text: str) -> list[int]:
    """As in "24(x2),8"."""
    counts: list[int] = []
    for entry in text.split(","):
        if not (found := re.fullmatch(r"([0-9]+)(?:\(x([1-9][0-9]*)\))?", entry)):
            raise Error(f"cannot read SLURM's CPU counts {text!r}: {entry!r} is not like 24 or 24(x2)")
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def seconds_in(text: str) -> float:
    """As in "1-12:00:00". Anything else, such as "UNLIMITED", has no end."""
    if not (found := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-9]+):([0-9]+)", text)):
        return math.inf
    days, hours, minutes, seconds = map(int, found.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for entry in ranges.split(","):
        found = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", entry)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not found or not span:
            raise Error(f"cannot read SLURM's node list {text!r}: {entry!r} is no number or rising range")
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers
