"""What each of a mesh's workers is doing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ._errors import Error
from ._runtime import Runtime

Phase: TypeAlias = Literal[
    "waiting", "preparing", "importing", "constructing", "idle", "running", "stopped", "dead"
]


@dataclass(frozen=True)
class WorkerStatus:
    rank: int
    host: str | None
    pid: int | None
    phase: Phase
    seconds: float
    """In this phase."""
    detail: str
    """What it waits for, the method that it runs, or why it died."""


def status_of(runtime: Runtime, origins: Sequence[int]) -> list[WorkerStatus]:
    from ._diagnose.runs import Run
    from ._run_folder import has_agent

    if not has_agent(runtime.folder) and not runtime.keeper:
        raise Error("status() works only on the driver's host, and this worker is on another")
    run = Run.at(runtime.folder)
    latest = {worker.origin: worker for worker in run.status().latest}
    if not latest.keys() >= set(origins):
        raise Error("this run no longer has a record of these workers")
    return [
        WorkerStatus(
            w.rank, (w.host or run.host) if w.pid else None, w.pid or None, w.phase, w.seconds, w.detail
        )
        for w in map(latest.__getitem__, origins)
    ]
