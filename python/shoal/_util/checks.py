"""Numbers that users give as options."""

import operator
from typing import Any

_AS_GOOD_AS_NEVER = 1e9  # seconds


def checked_seconds(what: str, seconds: Any) -> float:
    if isinstance(seconds, bool) or not hasattr(seconds, "__float__") or not seconds > 0:
        raise ValueError(f"{what} is a positive number of seconds, not {seconds!r}")
    return min(max(float(seconds), 1e-9), _AS_GOOD_AS_NEVER)


def checked_count(what: str, count: Any) -> int:
    if isinstance(count, float) and count.is_integer():  # as 4e9 bytes is
        count = int(count)
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count < 1 << 63:
        raise ValueError(f"{what} is a whole number of 1 or more, not {count!r}")
    return operator.index(count)
