"""Turns outcomes into rows, and rows into a table or JSON."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median

import psutil

from benchmarks.runner import Outcome
from benchmarks.workloads import WORKLOADS, Metric


@dataclass(frozen=True)
class Cell:
    status: str
    value: float | None  # the median of `trials`, unless one of them went wrong
    trials: list[float]
    reason: str
    output: str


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
        cells = {system: _cell(trials, index) for system, trials in outcomes.items()}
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
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]

    notes: dict[str, dict[str, None]] = {}
    for row in rows:
        for system, cell in row.cells.items():
            if cell.reason:
                notes.setdefault(f"{system} {cell.status}: {cell.reason}", {})[row.workload] = None
    text += ["", "Less is better. In brackets: plain Ray's figure divided by this one."]
    text += [f"- {note} [{', '.join(workloads)}]" for note, workloads in notes.items()]
    return "\n".join(text)


def write_json(path: Path, rows: list[Row], isolation: str) -> None:
    packages = ("shoal", "ray", "torchmonarch", "numpy", "cloudpickle")
    document = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in packages}},
        "hardware": {
            "cpu": _cpu_model(),
            "usable_cpus": len(os.sched_getaffinity(0)),
            "memory_bytes": psutil.virtual_memory().total,
            "platform": platform.platform(),
        },
        "isolation": isolation,
        "rows": [asdict(row) for row in rows],
    }
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _cell(outcomes: list[Outcome], index: int) -> Cell:
    trials = [outcome.values[index] for outcome in outcomes if outcome.status == "ok"]
    last = outcomes[-1]
    return Cell(
        last.status, median(trials) if last.status == "ok" else None, trials, last.reason, last.output
    )


def _figure(row: Row, system: str) -> str:
    cell = row.cells[system]
    if cell.value is None:
        return cell.status
    if system == "ray" or system not in row.times_ray:
        return _number(cell.value)
    return f"{_number(cell.value)} ({_number(row.times_ray[system])}x)"


def _verdict(row: Row) -> str:
    verdict = {True: "met", False: "MISSED", None: "not judged"}[row.met]
    if row.metric.times_ray is not None:
        return f"{row.metric.times_ray:g}x: {verdict}"
    if row.metric.at_most is not None:
        return f"at most {row.metric.at_most:g}: {verdict}"
    return ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
