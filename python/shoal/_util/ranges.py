"""Sets of numbers as "0-3,7", which is how Shoal lists ranks and Linux lists CPUs."""

import itertools
from collections.abc import Iterable


def ranges_of(numbers: Iterable[int]) -> list[str]:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return [f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans]


def numbers_in(text: str) -> frozenset[int]:
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return frozenset(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))
