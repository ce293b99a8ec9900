"""Text for people: in messages, reports and tables."""

from collections.abc import Iterable, Sequence

from shoal import _core


def first_few(items: Sequence[str], most: int) -> list[str]:
    """With a count in place of the rest."""
    return [*items[:most], f"and {len(items) - most:,} more"] if len(items) > most else list(items)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def byte_size(size: int) -> str:
    for power, unit in (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def indented(items: Iterable[str]) -> str:
    """To follow a message's first line."""
    return "".join(f"\n  {line}" for item in items for line in item.splitlines())


def printable(text: str) -> str:
    return _core.printable(text.encode(errors="backslashreplace"))


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def time_span(seconds: float) -> str:
    whole = int(seconds)
    if whole >= 2 * 86400:
        return f"{whole // 86400} days"
    if whole >= 3600:
        return f"{whole // 3600} h {whole % 3600 // 60} min"
    if whole >= 120:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole} s" if whole >= 10 else f"{seconds:.1f} s"


def fine_span(seconds: float) -> str:
    """To two or three digits, however short."""
    for unit, size in ("µs", 1e-6), ("ms", 1e-3), ("s", 1):
        if seconds < (999.5 if size < 1 else 100) * size:
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    return time_span(seconds)
