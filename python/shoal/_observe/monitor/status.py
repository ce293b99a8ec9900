"""What a run's workers are doing, as a table that fits a screen however many they are."""

import statistics
from collections.abc import Hashable, Iterator, Sequence

from shoal._util.words import counted, table, time_span

from ..doctor.pace import OVERDUE_TIMES, QUIET_SECONDS
from ..records.state import STARTING, STOPPED_STATES, Process, State, names

_MOST_ROWS = 16
_MOST_OF_A_KIND = 4  # where rows must be left out, so that many deaths hide nothing else
_FEWEST_USUAL = 8  # among which one can stand out

_Row = list[Process]


def table_of(state: State, workers: Sequence[Process], drivers_host: str, *, every: bool) -> list[str]:
    """With `every`, or if they are few, each of these workers has a row."""
    groups, left_out = [[worker] for worker in workers], list[Process]()
    if not every and len(set(workers) - set(state.outgoing)) > _MOST_ROWS:
        groups, left_out = _first_of(_folded(workers))
    rows = [("WORKER", "PID", "PHASE", "FOR", "THREADS", "MEMORY", "DETAIL"), *map(_cells_of, groups)]
    if any(worker.host for worker in state.shown):
        hosts = ["HOST", *(_hosts_of(group, drivers_host) for group in groups)]
        rows = [(row[0], host, *row[1:]) for row, host in zip(rows, hosts, strict=True)]
    return [table(rows), *_note_on(left_out)]


def _folded(workers: Sequence[Process]) -> list[_Row]:
    """What is wrong comes first, and of the dead the one that died first. Then the fewest."""
    alike: dict[Hashable, _Row] = {}
    for worker in workers:
        # Members of a pool are each in a call of their own.
        doing = worker.method if worker.phase in ("running", "idle") else worker.detail
        alike.setdefault((worker.mesh, worker.phase, _trouble_of(worker), worker.behind, doing), []).append(
            worker
        )
    rows = [
        (_trouble_of(part[0]), is_late, part) for some in alike.values() for is_late, part in _by_pace(some)
    ]
    rows.sort(
        key=lambda row: (row[0], not row[1], -row[2][0].seconds * (row[2][0].phase == "dead"), len(row[2]))
    )
    return [part for _, _, part in rows]


def _trouble_of(worker: Process) -> int:
    """The less, the worse."""
    troubles = (
        worker.phase == "dead",
        worker.is_silent and not worker.behind and not worker.has_ended,
        worker.process_state in STOPPED_STATES or worker.at_breakpoint,
        worker.phase in STARTING,
        not worker.has_ended,
        True,
    )
    return troubles.index(True)


def _by_pace(alike: _Row) -> Iterator[tuple[bool, _Row]]:
    """Those that have been at it far longer than most are apart from them."""
    late: _Row = []
    if len(alike) >= _FEWEST_USUAL and alike[0].phase not in ("idle", "stopped", "dead"):
        least = max(QUIET_SECONDS, OVERDUE_TIMES * statistics.median(worker.seconds for worker in alike))
        late, alike = [w for w in alike if w.seconds > least], [w for w in alike if w.seconds <= least]
    yield from ((part is late, part) for part in (late, alike) if part)


def _first_of(rows: list[_Row]) -> tuple[list[_Row], list[Process]]:
    """The rows to show, and the workers of the rest."""
    if len(rows) <= _MOST_ROWS:
        return rows, []
    places: dict[int, list[int]] = {}
    for place, row in enumerate(rows):
        places.setdefault(_trouble_of(row[0]), []).append(place)
    first = [place for some in places.values() for place in some[:_MOST_OF_A_KIND]]
    largest = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
    kept = set(list(dict.fromkeys([*largest[:1], *first, *largest]))[:_MOST_ROWS])
    rest = [worker for place, row in enumerate(rows) if place not in kept for worker in row]
    return [rows[place] for place in sorted(kept)], rest


def _note_on(left_out: Sequence[Process]) -> Iterator[str]:
    if left_out:
        dead = sum(worker.phase == "dead" for worker in left_out)
        more = counted(len(left_out), "more worker") + (f", {dead:,} of them dead" if dead else "")
        yield f"{more}. --mesh, --rank and --host choose among them, and --all shows each."


def _hosts_of(group: _Row, drivers: str) -> str:
    hosts = {worker.host or drivers for worker in group}
    silence = f" (behind {group[0].behind})" if group[0].behind else " (silent)" * group[0].is_silent
    return (hosts.pop() if len(hosts) == 1 else f"{len(hosts):,} hosts") + silence


def _cells_of(group: _Row) -> tuple[str, ...]:
    """Of several workers, the longest time, with that one's detail, and the most threads and memory."""
    first = max(group, key=lambda worker: worker.seconds)
    threads = max(worker.thread_count for worker in group)
    return (
        names(group),
        str(first.pid) if first.pid and len(group) == 1 else "-",
        first.phase + " (frozen)" * (first.process_state in STOPPED_STATES),
        time_span(first.seconds),
        str(threads or "-"),
        f"{max(worker.resident_bytes for worker in group) / 2**20:,.0f} MiB" if threads else "-",
        first.detail.partition("\n")[0],
    )
