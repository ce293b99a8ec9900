"""`shoal check`."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import shoal
from shoal._cli import _common
from shoal._engines import choice
from shoal._util.words import printable, table

if TYPE_CHECKING:
    from shoal._apps.check.findings import Finding
    from shoal._apps.check.measuring import Measurements

SUMMARY = "Test a cluster before a job: versions, GPUs, limits, reachability and bandwidth."

_MOST_FINDINGS = 8
_MOST_ROWS = 12


def register(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", choices=choice.NAMES, default="auto", help="whose hosts (default: as shoal.start())")
    add(
        "--srun",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option that the job gives srun, as in `--srun=--container-image=train.sqsh`",
    )
    add(
        "--join-timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long a host has to join (default: 120)",
    )
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from shoal._apps.check.findings import findings_of

    measured = _measure(arguments)
    findings = findings_of(measured)
    if arguments.json:
        _common.print_json(_as_json(measured, findings))
    else:
        print(*_lines(measured, findings), sep="\n", flush=True)
    if any(finding.is_fault for finding in findings):
        raise SystemExit(1)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _measure(arguments: argparse.Namespace) -> Measurements:
    from shoal._apps.check.measuring import Measurements, Prober

    options = {"srun": arguments.srun, "join_timeout": arguments.join_timeout}
    try:
        with shoal.start(arguments.engine, name="check", **options) as cluster:
            engine = cluster._controller.engine
            return Prober(engine.describe(), engine.all_hosts()).probe()
    except shoal.Error as error:
        return Measurements(failures=[f"a run cannot start: {error}"])


def _verdict(measured: Measurements, findings: list[Finding]) -> str:
    faults = sum(finding.is_fault for finding in findings)
    counts = {"fault": faults, "warning": len(findings) - faults}
    found = " and ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items() if count)
    where = measured.engine and f" on {measured.engine}"
    return f"{'FAILED' if faults else 'OK'}: {found or 'no faults'}{where}."


def _lines(measured: Measurements, findings: list[Finding]) -> Iterator[str]:
    yield printable(_verdict(measured, findings))
    for finding in findings[:_MOST_FINDINGS]:
        first, *rest = finding.text.splitlines()
        yield printable(f"  {'fault  ' if finding.is_fault else 'warning'}  {first}")
        yield from (printable(f"           {line}") for line in rest)
    if more := findings[_MOST_FINDINGS:]:
        yield f"  and {len(more)} more, which --json has"
    if measured.hosts:
        yield ""
        yield from _table(measured, {name for finding in findings for name in finding.hosts})


def _table(measured: Measurements, odd: set[str]) -> Iterator[str]:
    from shoal._apps.check.findings import in_bytes

    shown = sorted(measured.hosts, key=lambda host: host.name not in odd)[:_MOST_ROWS]
    sends = {sender: f"{in_bytes(rate)}/s to {to}" for (sender, to), rate in measured.ring.items()}
    rows = ["HOST ADDRESS PYTHON SHOAL TORCH CPUS GPUS FILES PROCESSES /dev/shm SENDS".split()]  # noqa: SIM905
    for host in filter(shown.__contains__, measured.hosts):
        software = [host.python, host.shoal, host.torch or "-"]
        hardware = [str(host.cpus), "?" if host.gpu_trouble else str(host.gpus)]
        processes = "no limit" if host.processes is None else str(host.processes)
        limits = [str(host.open_files), processes, in_bytes(host.shared_memory)]
        rows.append([host.name, host.address, *software, *hardware, *limits, sends.get(host.name, "-")])
    yield table(rows)
    if more := len(measured.hosts) - len(shown):
        yield f"and {more} more, which --json has"
    if len(measured.hosts) > 1 and not measured.unreachable and not measured.failures:
        yield "\nEvery host reaches every other."


def _as_json(measured: Measurements, findings: list[Finding]) -> dict[str, object]:
    def listed(is_fault: bool) -> list[object]:
        return [{"hosts": one.hosts, "text": one.text} for one in findings if one.is_fault == is_fault]

    rates = measured.retries | measured.ring
    return {
        "ok": not listed(True),
        "verdict": _verdict(measured, findings),
        "engine": measured.engine,
        "faults": listed(True),
        "warnings": listed(False),
        "hosts": [host._asdict() for host in measured.hosts],
        "unreachable": [{"from": a, "to": b, "why": why} for (a, b), why in measured.unreachable.items()],
        "bandwidth": [{"from": a, "to": b, "bytes_per_second": round(rates[a, b])} for a, b in rates],
    }
