"""The whole run, for all of the page but the timeline's bars and the selected rank."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from shoal._observe.monitor import serving
from shoal._observe.monitor.health import Observation
from shoal._observe.records.accounts import MethodTime
from shoal._observe.records.state import Process, State

from .usage import Usage


def overview_of(seen: Observation, usage: Usage) -> dict[str, Any]:
    run, state = seen.run, seen.state
    meshes = _meshes(seen, usage)
    return {
        "id": run.id,
        "name": run.name,
        "condition": state.condition,
        "age": run.age(state),
        "workers": sum(span[2] for mesh in meshes[1:] for span in mesh["ranks"]),
        "hosts": len({worker.host for worker in state.latest} | {""}),
        "notes": state.notes,
        "verdict": {"kind": seen.verdict.kind, "text": seen.verdict.text},
        "findings": [
            {"level": f.level, "kind": f.kind, "text": f.text, "ranks": _origins(state, f.workers)}
            for f in seen.findings
        ],
        "meshes": meshes,
        "gpus": usage.of_gpus(),
        "methods": [_method(state, method) for method in seen.methods],
        **serving.as_json(state),
    }


def _origins(state: State, ids: Iterable[int]) -> list[int]:
    return [worker.origin for worker in state.among(ids)]


def _method(state: State, method: MethodTime) -> dict[str, Any]:
    record = asdict(method)
    if method.straggler:
        record["straggler"]["origin"] = next(iter(_origins(state, [method.straggler.worker])), None)
    return record


def _meshes(seen: Observation, usage: Usage) -> list[dict[str, Any]]:
    """The driver first, as a mesh with no name."""
    ranks = {"": [seen.state.driver]}
    newest = {worker.mesh: worker.spawn for worker in seen.state.current}
    for worker in seen.state.current:
        # Of an earlier mesh of this name, only a death still matters. A watched job has no spawns.
        if worker.spawn == newest[worker.mesh] or worker.phase == "dead" or not seen.run.meshes:
            ranks.setdefault(worker.mesh, []).append(worker)
    shapes = {mesh["name"]: mesh["shape"] for mesh in seen.run.meshes}
    for name in {pool.name for pool in seen.state.pools} & ranks.keys():
        ranks[name].sort(key=lambda worker: worker.rank)
        if len(ranks[name]) != math.prod(shapes.get(name, {}).values()):  # it was resized
            shapes[name] = {}
    homes = {mesh["name"]: mesh.get("inside") for mesh in seen.run.meshes}
    busy = {role.name: role.busy for role in seen.roles} if seen.methods else {}
    return [
        {
            "name": name,
            "shape": shapes.get(name, {}),
            "inside": homes.get(name),
            "busy": busy.get(name),
            "ranks": _spans(seen, ranks.get(name, ())),
            "usage": usage.of_mesh(name),
        }
        for name in dict.fromkeys(["", *shapes, *ranks])
    ]


def phase_of(state: State, process: Process) -> str:
    if process.id:
        return process.phase
    return "stopped" if state.condition in ("ended", "lost") else "idle" if process.waiting_for else "running"


def _spans(seen: Observation, ranks: Iterable[Process]) -> list[list[Any]]:
    """Of neighbours that are alike: the first's origin and rank, their number, phase, method and host."""
    spans: list[list[Any]] = []
    for one in ranks:
        look = [phase_of(seen.state, one), one.method * bool(one.open_calls), one.host or seen.run.host]
        last = spans[-1] if spans else None
        if last and last[3:] == look and one.origin - last[0] == one.rank - last[1] == last[2]:
            last[2] += 1
        else:
            spans.append([one.origin, one.rank, 1, *look])
    return spans
