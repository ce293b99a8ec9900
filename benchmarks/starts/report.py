"""Turns outcomes into rows, and rows into a table."""

from dataclasses import dataclass

from benchmarks.outcomes import Cell, Outcome, cell_of
from benchmarks.output import VERDICTS, markdown, number
from benchmarks.starts.ways import WAYS, WORKERS, Target


@dataclass(frozen=True)
class Verdict:
    target: str
    times: float | None  # as the target puts it: slower, or faster
    met: bool | None


@dataclass(frozen=True)
class Row:
    way: str
    seconds: Cell
    verdicts: list[Verdict]


def rows_of(outcomes: dict[str, list[Outcome]]) -> list[Row]:
    cells = {way: cell_of(trials, 0) for way, trials in outcomes.items()}
    return [
        Row(way, cell, [_verdict(target, cell, cells.get(target.rival)) for target in WAYS[way].targets])
        for way, cell in cells.items()
    ]


def table(rows: list[Row]) -> str:
    lines = [["Way", f"Spawn to first answer, {WORKERS} workers", "Seconds", "Targets"]]
    for row in rows:
        figure = row.seconds.status if row.seconds.value is None else number(row.seconds.value)
        lines.append([row.way, WAYS[row.way].title, figure, "; ".join(map(_text_of, row.verdicts))])
    notes = [f"- {row.way} {row.seconds.status}: {row.seconds.reason}" for row in rows if row.seconds.reason]
    return "\n".join([*markdown(lines), "", *notes]).rstrip()


def _verdict(target: Target, own: Cell, rival: Cell | None) -> Verdict:
    if own.value is None or rival is None or rival.value is None:
        return Verdict(str(target), None, None)
    share = own.value / rival.value
    return Verdict(str(target), share if target.share > 1 else 1 / share, share <= target.share)


def _text_of(verdict: Verdict) -> str:
    times = "" if verdict.times is None else f" ({number(verdict.times)}x)"
    return f"{verdict.target}: {VERDICTS[verdict.met]}{times}"
