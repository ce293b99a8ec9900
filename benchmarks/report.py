"""Turns outcomes into rows, and rows into a table."""

from dataclasses import dataclass

from benchmarks.outcomes import Cell, Metric, Outcome, cell_of
from benchmarks.output import VERDICTS, markdown, number


@dataclass(frozen=True)
class Row:
    workload: str
    metric: Metric
    cells: dict[str, Cell]
    speeds: dict[str, float]  # each other system's value over Shoal's


def rows_of(workload: str, metrics: list[Metric], outcomes: dict[str, list[Outcome]]) -> list[Row]:
    rows = []
    for index, metric in enumerate(metrics):
        cells = {system: cell_of(trials, index) for system, trials in outcomes.items()}
        values = {system: cell.value for system, cell in cells.items() if cell.value is not None}
        own = values.pop("shoal", None)
        rows.append(
            Row(workload, metric, cells, {system: value / own for system, value in values.items() if own})
        )
    return rows


def table(rows: list[Row]) -> str:
    """Markdown, with the reason for each missing figure below it."""
    systems = list(rows[0].cells)
    lines = [["Work", *systems, "Shoal's targets"]]
    for row in rows:
        title = f"{row.metric.title} ({row.metric.unit})"
        lines.append([title, *(_figure(row, system) for system in systems), _verdict(row)])
    text = markdown(lines)

    notes: dict[str, dict[str, None]] = {}
    for row in rows:
        for system, cell in row.cells.items():
            if cell.reason:
                notes.setdefault(f"{system} {cell.status}: {cell.reason}", {})[row.workload] = None
    text += ["", "Less is better. In brackets: that figure divided by Shoal's."]
    text += [f"- {note} [{', '.join(workloads)}]" for note, workloads in notes.items()]
    return "\n".join(text)


def _figure(row: Row, system: str) -> str:
    cell = row.cells[system]
    if cell.value is None:
        return cell.status
    return number(cell.value) + (f" ({number(row.speeds[system])}x)" if system in row.speeds else "")


def _verdict(row: Row) -> str:
    verdicts = []
    for system, least in row.metric.rivals.items():
        target = f"{least:g}x {system}" if least >= 1 else f"within {1 / least:g}x {system}"
        verdicts.append(
            f"{target}: {VERDICTS[row.speeds[system] >= least if system in row.speeds else None]}"
        )
    if (most := row.metric.at_most) is not None:
        own = row.cells["shoal"].value if "shoal" in row.cells else None
        verdicts.append(f"at most {most:g}: {VERDICTS[None if own is None else own <= most]}")
    return "; ".join(verdicts)
