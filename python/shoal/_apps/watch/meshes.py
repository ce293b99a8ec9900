"""Describes Ray's workers as the meshes, ranks and calls that the doctor knows.

Ray has no calls that ranks share. So the Nth calls of a method on the ranks of a group are taken as one.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from shoal._observe.doctor.verdict import collective_of
from shoal._observe.doctor.wording import grouped
from shoal._observe.records.state import Call, Process

from . import board

_TASKS = "tasks"
_RAYS_LOOP = "/ray/_private/worker.py"
_RAYS_EXECUTOR = "/ray/_private/function_manager.py"


@dataclass(eq=False)
class WatchedWorker:
    id: int
    record: dict[str, Any]  # the latest from its parent
    heard: float
    is_silent: bool = False
    was_cut_short: bool = False  # by `shoal stop`
    origin: int = 0
    mesh: str = ""
    rank: int = 0
    view: dict[str, Any] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return "phase" in self.record

    def calls_of(self, method: str) -> Mapping[str, Any]:
        calls: Mapping[str, Any] = self.record["calls"].get(method, {"count": 0, "open": 0, "failed": False})
        return calls


def assign_ranks(workers: Iterable[WatchedWorker]) -> None:
    """A mesh is the actors of one class and rendezvous. A restarted actor keeps its place."""
    incarnations: dict[object, list[WatchedWorker]] = {}
    for worker in workers:
        incarnations.setdefault(worker.record["actor_id"] or worker.id, []).append(worker)
    meshes: dict[tuple[str, str, int], dict[int, list[WatchedWorker]]] = {}
    for series in sorted(incarnations.values(), key=lambda series: _told_rank(series) is None):
        told = _told_rank(series)
        actor, world = series[0].record["actor"] or _TASKS, series[0].record["world"] or ""
        for number in itertools.count():
            if told not in (ranks := meshes.setdefault((actor, world, number), {})):
                break
        ranks[next(free for free in itertools.count() if free not in ranks) if told is None else told] = (
            series
        )
    seen: dict[str, int] = {}
    for (actor, _, _), ranks in meshes.items():
        seen[actor] = seen.get(actor, 0) + 1
        for rank, series in ranks.items():
            for worker in series:
                worker.mesh = actor if seen[actor] == 1 else f"{actor}#{seen[actor]}"
                worker.rank, worker.origin = rank, series[0].id


def describe(workers: list[WatchedWorker], host: str, now: float) -> dict[str, Any]:
    """The workers and calls of state.json."""
    assign_ranks(workers)
    for worker in workers:
        worker.view = _view_of(worker, host, now - worker.heard)
    latest = {worker.origin: worker for worker in workers}.values()
    calls: list[tuple[Call, list[WatchedWorker]]] = []
    for mesh in grouped(latest, lambda worker: worker.mesh):
        busy = [worker for worker in mesh if worker.view["open_calls"] and worker.view["phase"] != "dead"]
        for running in grouped(busy, lambda worker: worker.view["method"]):
            calls.append((_call_of(len(calls) + 1, running, mesh), running))
    # A controller that sits in ray.get() is explained by the calls that it waits for.
    calls = [(call, running) for call, running in calls if not all(map(_waits_for_ray, running))] or calls
    calls.sort(key=lambda pair: -max(worker.view["call_seconds"] for worker in pair[1]))
    by_end = sorted(workers, key=lambda worker: worker.heard if worker.has_ended else now)
    return {"workers": [worker.view for worker in by_end], "calls": [asdict(call) for call, _ in calls]}


def _told_rank(series: list[WatchedWorker]) -> int | None:
    return next((worker.record["rank"] for worker in series if worker.record["rank"] is not None), None)


def _view_of(worker: WatchedWorker, host: str, age: float) -> dict[str, Any]:
    record = worker.record
    method, call = board.latest(record["calls"])
    open_calls = sum(call["open"] for call in record["calls"].values())
    if record.get("phase") == "stopped" and not worker.was_cut_short:
        open_calls = 0  # nobody waits for a call that Ray was told to end
    title = f"{method}(), call {call['count']}"
    phase, detail = "idle", f"after {title}"
    if not method:
        phase, detail = "preparing", "starting its first call"
    elif open_calls:
        phase = "constructing" if method == "__init__" else "running"
        detail = title + (f", and {open_calls - 1} more" if open_calls > 1 else "")
    return {key: record[key] for key in Process.__annotations__ if key in record} | {
        "id": worker.id,
        "origin": worker.origin,
        "mesh": worker.mesh,
        "rank": worker.rank,
        "host": "" if record["host"] == host else record["host"],
        "is_silent": worker.is_silent,
        "phase": record.get("phase", phase),
        "detail": record.get("detail", detail),
        "seconds": age + (0 if worker.has_ended else call["seconds"]),
        "method": method,
        "open_calls": open_calls,
        "call_seconds": call["seconds"] if open_calls else 0,
        "threads": _working_first(record.get("threads", [])),
    }


def _working_first(threads: list[list[dict[str, Any]]]) -> list[list[dict[str, Any]]]:
    """The main thread of a threaded or async actor only hands calls out."""
    if not threads or not threads[0] or not _is_in(threads[0][0], _RAYS_LOOP, "main_loop"):
        return threads
    others = threads[1:]
    working = [
        stack
        for stack in others
        if any(
            frame["file"].endswith(_RAYS_EXECUTOR) or frame["function"] == "_resume_span" for frame in stack
        )
    ]
    first = working[0] if working else []
    return [first, *(stack for stack in others if stack is not first)]


def _is_in(frame: Mapping[str, Any], file: str, function: str) -> bool:
    return bool(frame["file"].endswith(file) and frame["function"] == function)


def _call_of(id: int, running: list[WatchedWorker], mesh: list[WatchedWorker]) -> Call:
    method = running[0].view["method"]
    number = min(worker.calls_of(method)["count"] for worker in running)
    for worker in running:
        worker.view["call"] = id
    in_collective = any(collective_of(Process.of(worker.view)) for worker in running)
    are_peers = in_collective or running[0].record["rank"] is not None
    others = [w for w in mesh if are_peers and w not in running and w.view["phase"] != "stopped"]
    finished = [w for w in others if w.calls_of(method)["count"] >= number or w.has_ended]
    # A method may be meant for some ranks only. A collective is not.
    late = [worker for worker in others if in_collective and worker not in finished]
    failed = any(worker.has_ended or worker.calls_of(method)["failed"] for worker in finished)
    done, missing = [worker.id for worker in finished], [worker.id for worker in [*running, *late]]
    return Call(id, method, failed=failed, finished=done, missing=missing, number=number)


def _waits_for_ray(worker: WatchedWorker) -> bool:
    innermost: list[dict[str, Any]] = next(iter(worker.view["threads"]), [])[:1]
    return any(_is_in(frame, _RAYS_LOOP, name) for frame in innermost for name in ("get_objects", "wait"))
