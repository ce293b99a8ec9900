"""Describes Ray's workers as the meshes, ranks and calls that the doctor knows.

Ray has no calls that ranks share. So the Nth calls of a method on the ranks of a group are taken as one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal._observe.doctor.verdict import collective_of, grouped
from shoal._observe.records.state import Process

from . import board

_TASKS = "tasks"
_SHOWN = ("pid", "process_state", "thread_count", "resident_bytes", "cores", "runnable", "hogs_gil", "tasks")
_RAYS_LOOP = "/ray/_private/worker.py"
_RAYS_EXECUTOR = "/ray/_private/function_manager.py"


@dataclass(eq=False)
class Member:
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


def assign_ranks(members: Iterable[Member]) -> None:
    """A mesh is the actors of one class and rendezvous. A restarted actor keeps its place."""
    incarnations: dict[object, list[Member]] = {}
    for member in members:
        incarnations.setdefault(member.record["actor_id"] or member.id, []).append(member)
    meshes: dict[tuple[str, str, int], dict[int, list[Member]]] = {}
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
            for member in series:
                member.mesh = actor if seen[actor] == 1 else f"{actor}#{seen[actor]}"
                member.rank, member.origin = rank, series[0].id


def describe(members: list[Member], host: str, now: float) -> dict[str, Any]:
    """The workers and calls of state.json."""
    assign_ranks(members)
    for member in members:
        member.view = _view_of(member, host, now - member.heard)
    latest = {member.origin: member for member in members}.values()
    calls: list[dict[str, Any]] = []
    for mesh in grouped(latest, lambda member: member.mesh):
        busy = [member for member in mesh if member.view["open_calls"] and member.view["phase"] != "dead"]
        for running in grouped(busy, lambda member: member.view["method"]):
            calls.append(_call_of(len(calls) + 1, running, mesh))
    # A controller that sits in ray.get() is explained by the calls that it waits for.
    calls = [call for call in calls if not call["only_waits"]] or calls
    by_end = sorted(members, key=lambda member: member.heard if member.has_ended else now)
    return {
        "workers": [member.view for member in by_end],
        "calls": sorted(calls, key=lambda call: -call["seconds"]),
    }


def _told_rank(series: list[Member]) -> int | None:
    return next((member.record["rank"] for member in series if member.record["rank"] is not None), None)


def _view_of(member: Member, host: str, age: float) -> dict[str, Any]:
    record = member.record
    method, call = board.latest(record["calls"])
    open_calls = sum(call["open"] for call in record["calls"].values())
    if record.get("phase") == "stopped" and not member.was_cut_short:
        open_calls = 0  # nobody waits for a call that Ray was told to end
    title = f"{method}(), call {call['count']}"
    phase, detail = "idle", f"after {title}"
    if not method:
        phase, detail = "preparing", "starting its first call"
    elif open_calls:
        phase = "constructing" if method == "__init__" else "running"
        detail = title + (f", and {open_calls - 1} more" if open_calls > 1 else "")
    return {key: record[key] for key in _SHOWN if key in record} | {
        "id": member.id,
        "origin": member.origin,
        "mesh": member.mesh,
        "rank": member.rank,
        "host": "" if record["host"] == host else record["host"],
        "is_silent": member.is_silent,
        "phase": record.get("phase", phase),
        "detail": record.get("detail", detail),
        "seconds": age + (0 if member.has_ended else call["seconds"]),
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


def _call_of(id: int, running: list[Member], mesh: list[Member]) -> dict[str, Any]:
    method = running[0].view["method"]
    number = min(member.calls_of(method)["count"] for member in running)
    for member in running:
        member.view["call"] = id
    in_collective = any(collective_of(Process.of(member.view)) for member in running)
    are_peers = in_collective or running[0].record["rank"] is not None
    others = [m for m in mesh if are_peers and m not in running and m.view["phase"] != "stopped"]
    finished = [m for m in others if m.calls_of(method)["count"] >= number or m.has_ended]
    # A method may be meant for some ranks only. A collective is not.
    late = [member for member in others if in_collective and member not in finished]
    return {
        "id": id,
        "method": method,
        "number": number,
        "missing": [member.id for member in [*running, *late]],
        "finished": [member.id for member in finished],
        "failed": any(member.has_ended or member.calls_of(method)["failed"] for member in finished),
        "seconds": max(member.view["call_seconds"] for member in running),
        "only_waits": all(map(_waits_for_ray, running)),
    }


def _waits_for_ray(member: Member) -> bool:
    innermost: list[dict[str, Any]] = next(iter(member.view["threads"]), [])[:1]
    return any(_is_in(frame, _RAYS_LOOP, name) for frame in innermost for name in ("get_objects", "wait"))
