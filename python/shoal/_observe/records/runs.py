"""Finds this user's runs, and asks them how they are."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from shoal import _core
from shoal._errors import Error
from shoal._runtime import Runtime
from shoal._util import timeouts

from . import events, run_folder, schema
from .packets import packet_of, read_packet
from .state import Call, Process, SavedState, State
from .status import WorkerStatus

_MOST_ENDS = 2**24  # bytes of events, from all workers, that stand in for a driver that does not answer


class BadRun(Error):
    """There is no such run, or its files cannot be read."""


class DeclaredMesh(TypedDict):
    name: str
    shape: dict[str, int]
    guest: int
    inside: str | None


class PassedOver(NamedTuple):
    """The hosts that a fetch could not get everything from."""

    incomplete: frozenset[str]
    # Those that may yet fill the gaps in their files, so that no place in one is sure to last.
    unsettled: frozenset[str]


@dataclass(frozen=True)
class _SavedRun:
    """The schema of run.json."""

    name: str
    host: str
    pid: int
    started: float
    started_monotonic_ns: int
    meshes: list[DeclaredMesh]
    command: list[str]
    interactive: bool
    stall_after: float | None
    error: str | None


@dataclass(frozen=True)
class Run(_SavedRun):
    folder: str

    @classmethod
    def at(cls, folder: str) -> Run:
        record = read_record(os.path.join(folder, "run.json"), _SavedRun)
        return cls(folder=folder, **{key: record[key] for key in _SavedRun.__annotations__})

    @property
    def id(self) -> str:
        return os.path.basename(self.folder)

    @property
    def guests(self) -> dict[int, str]:
        """The names of the meshes that are inside others."""
        return {mesh["guest"]: mesh["name"] for mesh in self.meshes if mesh["guest"]}

    @property
    def is_running(self) -> bool:
        return run_folder.has_agent(self.folder)

    def status(self) -> State:
        return self._state("status")

    def glance(self) -> State:
        """With the unfinished calls. Unlike an examination, it touches no worker."""
        return self._with_calls(self._state("glance"))

    def examine(self) -> State:
        """With stacks, conditions and unfinished calls, as far as they can be had."""
        return self._with_calls(self._state("examine"))

    def saved_state(self) -> State:
        """The last on disk, whether or not it has an agent."""
        path = os.path.join(self.folder, "state.json")
        record = read_record(path, SavedState) if os.path.exists(path) else {"time": self.started}
        condition = "lost" if self.host == socket.gethostname() else "elsewhere"
        return State.of(self.id, "ended" if record.get("ending") else condition, self.error, record)

    def fetch(self, suffix: str, workers: Iterable[Process] | None = None, tail_bytes: int = 0) -> PassedOver:
        """Brings those files of these workers, or all such files, from the hosts that have kept them.

        It passes over a host that does not answer. With `tail_bytes`, a file may have a gap before those.
        """
        away = [str(worker.id) for worker in workers or () if worker.host]
        question = " ".join(["fetch", suffix, str(tail_bytes), *away])
        answer = (self._ask(question) if away or workers is None else None) or {}
        return PassedOver(*(frozenset(answer.get(key, ())) for key in PassedOver._fields))

    def incomplete_hosts(self, workers: Iterable[Process], fetched: PassedOver) -> set[str]:
        """Those of these workers' hosts that have records which the folder lacks, after that fetch."""
        hosts = {worker.host for worker in workers if worker.host}
        if not hosts or self.is_running:
            return hosts & fetched.incomplete
        return hosts & self.saved_state().hosts_keeping_records

    def age(self, state: State) -> float:
        """How long it had been running."""
        if not state.monotonic_ns:
            return max(0.0, state.time - self.started)
        return (state.monotonic_ns - self.started_monotonic_ns) / 1e9

    def stop(self, *, at_once: bool) -> None:
        """Returns when its agent has gone, and so every worker."""
        if refusal := (self._ask("kill" if at_once else "stop") or {}).get("refusal"):
            raise BadRun(refusal)
        while self.is_running:
            time.sleep(0.02)

    def _with_calls(self, state: State) -> State:
        if not state.calls and state.driver.condition in ("", "stopped"):
            state.calls = self._calls_from_records(state)
        return state

    def _state(self, question: str) -> State:
        def read() -> State:
            if (record := self._ask(question)) is not None:
                return State.of(self.id, "ended" if record["ending"] else "running", self.error, record)
            return self.saved_state()

        # A large run's is a million objects in no cycle.
        state: State = _core.without_collecting(read)
        return state

    def _ask(self, question: str) -> dict[str, Any] | None:
        """None if it has no agent on this host."""
        try:
            with run_folder.connect(self.folder, run_folder.AGENT_SOCKET) as agent:
                agent.settimeout(timeouts.AGENT_ANSWER)
                agent.sendall(packet_of(question.encode()), socket.MSG_NOSIGNAL)
                with agent.makefile("rb") as stream:
                    while (answer := read_packet(stream)) == b"":  # it is still at work
                        pass
                    return None if answer is None else dict(json.loads(answer))
        except TimeoutError:
            raise Error(f"the agent of run {self.id} does not answer; it may have been stopped") from None
        except (OSError, ValueError):
            return None

    def _calls_from_records(self, state: State) -> dict[int, Call]:
        """Without the driver to ask: the calls that workers are in, and who else recorded finishing them."""
        calls: dict[int, Call] = {}
        busy = [worker for worker in state.latest if worker.open_calls and worker.phase != "dead"]
        for worker in sorted(busy, key=lambda worker: -worker.call_seconds):
            calls.setdefault(worker.call, Call(worker.call, worker.method)).missing.append(worker.id)
        if not calls:
            return calls
        self.fetch(
            ".events", state.workers.values(), min(events.LATEST_BYTES, _MOST_ENDS // len(state.workers))
        )
        wanted = set(calls)
        for worker in state.workers.values():
            ends = events.latest_ends(self.folder, worker.id, wanted)
            if worker.phase == "dead" and worker.open_calls:
                ends[worker.call] = True
            for call in wanted.intersection(ends):
                calls[call].finished.append(worker.id)
                calls[call].failed |= ends[call]
        return calls


def all_runs() -> list[Run]:
    """Oldest first. Folders that cannot be read are passed over."""
    found = []
    for folder in run_folder.run_folders():
        with contextlib.suppress(BadRun):
            found.append(Run.at(folder))
    return sorted(found, key=lambda run: run.started)


def find_run(wanted: str | None) -> Run:
    """By id, the start or end of one, name, or folder. Running ones go first, and then the latest."""
    # A bare word may be the name of a run and of some other folder too.
    is_path = wanted and (os.sep in wanted or wanted in (os.curdir, os.pardir))
    if wanted and (os.path.isdir(wanted) if is_path else os.path.isfile(os.path.join(wanted, "run.json"))):
        return Run.at(os.path.abspath(wanted))
    if wanted and os.path.isdir(exact := os.path.join(run_folder.runs_folder(), wanted)):
        return Run.at(exact)
    runs = all_runs()
    if wanted is not None:
        named = [run for run in runs if run.name == wanted]
        runs = named or [
            run for run in runs if wanted and (run.id.startswith(wanted) or run.id.endswith(wanted))
        ]
    running = [run for run in runs if run.is_running]
    if len(running) > 1:
        listed = ", ".join(run.id if run.name == run.id else f"{run.id} ({run.name})" for run in running)
        raise BadRun(f"say which of these runs: {listed}")
    if not runs:
        which = "no run" if wanted is None else f"no run {wanted!r}"
        raise BadRun(
            f"there is {which} in {run_folder.runs_folder()}. "
            "Was it started with another SHOAL_RUNS_DIR or TMPDIR?"
        )
    return (running or runs)[-1]


def read_record(path: str, expected: type) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except (OSError, ValueError, RecursionError) as error:
        raise BadRun(f"could not read {path}: {error}") from None
    found = record.get("format") if isinstance(record, dict) else None
    if found != run_folder.FORMAT:
        raise BadRun(f"{path} has format {found!r:.20}, and this Shoal reads format {run_folder.FORMAT}")
    try:
        schema.check(record, expected)
    except schema.Damaged as error:
        raise BadRun(f"{path} is damaged: {error}") from None
    return dict(record)


def status_of(runtime: Runtime, origins: Sequence[int]) -> list[WorkerStatus]:
    """The answer to `Mesh.status()`."""
    if not run_folder.has_agent(runtime.folder) and not runtime.is_driver:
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
