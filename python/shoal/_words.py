"""For messages."""

from collections.abc import Sequence


def first_few(items: Sequence[str], most: int) -> list[str]:
    """With a count in place of the rest."""
    return [*items[:most], f"and {len(items) - most} more"] if len(items) > most else list(items)
