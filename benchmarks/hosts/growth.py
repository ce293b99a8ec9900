"""A table of how a call's cost grows with the mesh, and what that comes to on a far larger one."""

import numpy as np

from benchmarks.hosts.workloads import FORETOLD, OF_A_SIZE, PER_CALL, SIZES
from benchmarks.output import markdown, number
from benchmarks.weights.report import Row


def table(rows: list[Row]) -> str:
    lines = [["Hosts", "Ranks", *(f"{metric.title} ({metric.unit})" for metric in OF_A_SIZE)]]
    for name in dict.fromkeys(row.workload for row in rows):
        cells = [row.cell for row in rows if row.workload == name]
        figures = [cell.status if cell.value is None else number(cell.value) for cell in cells]
        lines.append([str(SIZES[name].hosts), str(SIZES[name].ranks), *figures])
    fits = [_fit([row for row in rows if row.metric == metric]) for metric in PER_CALL]
    notes = [f"- {row.workload} {row.cell.status}: {row.cell.reason}" for row in rows if row.cell.reason]
    legend = "For one empty call to every rank. Bytes include the packets' headers."
    return "\n".join([*markdown(lines), "", legend, *filter(None, fits), *dict.fromkeys(notes)])


def _fit(rows: list[Row]) -> str:
    """By least squares of the relative error. Nothing, unless hosts and ranks varied apart."""
    measured = {SIZES[row.workload]: row.cell.value for row in rows if row.cell.value}
    terms = np.array([[1, size.hosts, size.ranks] for size in measured])
    if len(measured) <= 3 or np.linalg.matrix_rank(terms) < 3:
        return ""
    shares = terms / np.array(list(measured.values()))[:, None]
    fixed, by_host, by_rank = weights = np.linalg.lstsq(shares, np.ones(len(measured)), rcond=None)[0]
    foretold = weights @ [1, FORETOLD.hosts, FORETOLD.ranks]
    return (
        f"- {rows[0].metric.title}: {fixed:.3g} {by_host:+.3g} a host {by_rank:+.3g} a rank fits within "
        f"{abs(shares @ weights - 1).max():.0%}, and extrapolates to {number(foretold)} "
        f"{rows[0].metric.unit} for {FORETOLD.ranks:,} ranks on {FORETOLD.hosts} hosts."
    )
