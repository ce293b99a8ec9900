"""Turns outcomes into a table with a row for each system and metric."""

from dataclasses import dataclass

from benchmarks.outcomes import Cell, Metric, Outcome, cell_of
from benchmarks.output import VERDICTS, markdown, number
from benchmarks.weights.workloads import Workload


@dataclass(frozen=True)
class Row:
    workload: str
    metric: Metric
    system: str
    cell: Cell
    ratio: float | None  # a rival's time over Shoal's
    target: str
    met: bool | None  # None without a target, or without the figures to judge it


def rows_of(name: str, workload: Workload, outcomes: dict[str, list[Outcome]]) -> list[Row]:
    rows = []
    for index, metric in enumerate(workload.metrics if workload.own in outcomes else []):
        cell = cell_of(outcomes[workload.own], index)
        met = None if metric.at_most is None or cell.value is None else cell.value <= metric.at_most
        target = "" if metric.at_most is None else f"at most {metric.at_most:g}"
        rows.append(Row(name, metric, workload.own, cell, None, target, met))
    own = rows[0].cell.value if rows else None
    for system, least in workload.rivals.items():
        if system in outcomes:
            cell = cell_of(outcomes[system], 0)
            ratio = cell.value / own if cell.value and own else None
            met = None if least is None or ratio is None else ratio >= least
            target = "" if least is None else f"{least:g}x"
            rows.append(Row(name, workload.metrics[0], system, cell, ratio, target, met))
    return rows


def table(rows: list[Row]) -> str:
    """Markdown, with the reason for each missing figure below it."""
    heading = ["Work", "System", "Fastest variant", "Figure", "Shoal's speed", "Shoal's target"]
    notes = [f"- {row.system} {row.cell.status}: {row.cell.reason}" for row in rows if row.cell.reason]
    legend = "Less is better. Shoal's speed is that row's time divided by Shoal's."
    return "\n".join([*markdown([heading, *map(_line, rows)]), "", legend, *dict.fromkeys(notes)])


def exit_status(rows: list[Row]) -> int:
    return int(any(row.cell.status != "ok" for row in rows if row.system in ("shoal", "ray-shoal")))


def _line(row: Row) -> list[str]:
    return [
        row.metric.title,
        row.system,
        "; ".join(dict.fromkeys(row.cell.variants)),
        row.cell.status if row.cell.value is None else f"{number(row.cell.value)} {row.metric.unit}",
        "" if row.ratio is None else f"{number(row.ratio)}x",
        row.target and f"{row.target}: {VERDICTS[row.met]}",
    ]
