"""The answer to `Mesh.status()`."""

from collections.abc import Sequence

from shoal._errors import Error
from shoal._runtime import Runtime

from .run_folder import has_agent
from .runs import Run
from .status import WorkerStatus


def status_of(runtime: Runtime, origins: Sequence[int]) -> list[WorkerStatus]:
    if not has_agent(runtime.folder) and not runtime.is_driver:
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
