"""Turns outcomes into rows, and rows into a table."""

from dataclasses import dataclass

from benchmarks.outcomes import Cell, Metric, Outcome, cell_of
from benchmarks.output import VERDICTS, markdown, number
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Row:
    workload: str
    metric: Metric
    cells: dict[str, Cell]
    times_ray: dict[str, float]  # plain Ray's value over each system's
    met: bool | None  # None without a target, or without the figures to judge it


def rows_of(workload: str, outcomes: dict[str, list[Outcome]]) -> list[Row]:
    rows = []
    for index, metric in enumerate(WORKLOADS[workload].metrics):
        cells = {system: cell_of(trials, index) for system, trials in outcomes.items()}
        values = {system: cell.value for system, cell in cells.items() if cell.value is not None}
        ratios = {
            system: values["ray"] / value for system, value in values.items() if value and "ray" in values
        }
        met = None
        if metric.times_ray is not None and "shoal" in ratios:
            met = ratios["shoal"] >= metric.times_ray
        elif metric.at_most is not None and "shoal" in values:
            met = values["shoal"] <= metric.at_most
        rows.append(Row(workload, metric, cells, ratios, met))
    return rows


def table(rows: list[Row]) -> str:
    """Markdown, with the reason for each missing figure below it."""
    systems = list(rows[0].cells)
    lines = [["Work", *systems, "Shoal's target"]]
    for row in rows:
        title = f"{row.metric.title} ({row.metric.unit})"
        lines.append([title, *(_figure(row, system) for system in systems), _verdict(row)])
    text = markdown(lines)

    notes: dict[str, dict[str, None]] = {}
    for row in rows:
        for system, cell in row.cells.items():
            if cell.reason:
                notes.setdefault(f"{system} {cell.status}: {cell.reason}", {})[row.workload] = None
    text += ["", "Less is better. In brackets: plain Ray's figure divided by this one."]
    text += [f"- {note} [{', '.join(workloads)}]" for note, workloads in notes.items()]
    return "\n".join(text)


def _figure(row: Row, system: str) -> str:
    cell = row.cells[system]
    if cell.value is None:
        return cell.status
    if system == "ray" or system not in row.times_ray:
        return number(cell.value)
    return f"{number(cell.value)} ({number(row.times_ray[system])}x)"


def _verdict(row: Row) -> str:
    verdict = VERDICTS[row.met]
    if row.metric.times_ray is not None:
        return f"{row.metric.times_ray:g}x: {verdict}"
    if row.metric.at_most is not None:
        return f"at most {row.metric.at_most:g}: {verdict}"
    return ""
