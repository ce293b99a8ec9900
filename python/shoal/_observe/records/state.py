"""A run at one moment, as its agent describes it."""

from __future__ import annotations

import functools
import linecache
import operator
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict, TypeVar

from shoal._util.ranges import numbers_in, ranges_of

from .events import CALL_NUMBERS
from .serving import Member, Pool, Queue, QueueEnd
from .status import Phase

T = TypeVar("T")

_CALL_COUNT_BITS = 42
_COMPUTING_CORES = 0.2
_WAITING_FILES = ("/selectors.py", "/threading.py", "/queue.py")
_MOST_RANGES, _MOST_MESHES = 8, 8  # in a list of names
STOPPED_STATES = ("T", "t")
STARTING = ("waiting", "preparing", "importing", "constructing")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    place: str
    owner: str  # user, library or shoal

    MAY_BE_NUMBER = True  # type: ignore[misc]  # in a record, where it repeats an earlier one

    @property
    def source(self) -> str:
        # A script may have come from a pipe, such as /dev/stdin, where a read would wait.
        return linecache.getline(self.file, self.line).strip() if os.path.isfile(self.file) else ""


Stack = tuple[Frame, ...]
"""Innermost first, and without Shoal's own frames."""


class Frames:
    """Those of one list of workers, in which a frame that comes again is given by its number."""

    def __init__(self) -> None:
        self._known: dict[int, Frame | None] = {}  # None for Shoal's own

    def stack_of(self, records: list[Any]) -> Stack:
        if dict in map(type, records):
            records = [self._add(one) if type(one) is dict else one for one in records]
        return tuple(filter(None, map(self._known.get, records)))

    def _add(self, record: Mapping[str, Any]) -> int:
        number = len(self._known)
        self._known[number] = None if record["owner"] == "shoal" else _frame(*_FRAME_KEYS(record))
        return number


_FRAME_KEYS = operator.itemgetter(*Frame._fields)
_frame = functools.lru_cache(4096)(Frame)  # stacks of the very same frames are quick to compare


class Total(TypedDict):
    name: str
    kind: int
    guest: int
    calls: int
    raised: int
    queued: float
    moving: float
    running: float
    longest: float
    busy: float
    since_last: float


class OpenEvent(TypedDict):
    name: str
    kind: int
    guest: int
    id: int
    parent: int
    start_ns: int
    seconds: float
    queued: float


@dataclass(eq=False)
class Process:
    """The driver, whose id is 0, or a worker."""

    id: int = 0
    origin: int = 0
    mesh: str = ""
    rank: int = 0
    host: str = ""  # unless it is the driver's
    pid: int = 0
    is_silent: bool = False  # its host did not answer, so this is older news
    behind: str = ""  # the silent host through which its own reports, if that is why
    phase: Phase = "running"
    seconds: float = 0
    detail: str = ""
    call: int = 0  # the running one, or else the last
    method: str = ""
    open_calls: int = 0  # of an ended worker: at its end
    call_seconds: float = 0
    waiting_for: int = 0
    at_breakpoint: bool = False
    is_fetching: bool = False
    process_state: str = ""
    thread_count: int = 0
    resident_bytes: int = 0
    peak_bytes: int = 0  # once it has ended
    recent_cores: float = 0
    age: float = 0
    cpu_seconds: float = 0
    waited_seconds: float = 0  # by its main thread, for results
    waiting_seconds: float = 0  # the part of that which still lasts
    totals: list[Total] = field(default_factory=list)  # by method and span
    open: list[OpenEvent] = field(default_factory=list)  # its unfinished calls and spans
    # The rest is known only from an examination.
    cores: float | None = None
    runnable: bool = False
    hogs_gil: bool = False
    threads: list[Stack] = field(default_factory=list)
    tasks: list[Stack] = field(default_factory=list)

    @classmethod
    def of(cls, record: Mapping[str, Any], frames: Frames | None = None) -> Process:
        """`frames` are those of the workers before it in its list."""
        process, stack_of = _from_record(cls, record), (frames or Frames()).stack_of
        process.threads = list(map(stack_of, record.get("threads", ())))
        process.tasks = list(map(stack_of, record.get("tasks", ())))
        return process

    @functools.cached_property
    def spawn(self) -> int:
        """The same for the ranks of one mesh, and not for those of an earlier mesh of that name."""
        return self.origin - self.rank

    @property
    def busy_seconds(self) -> float:
        return min(self.age, sum(self.busy_by_guest().values()))

    def busy_by_guest(self) -> dict[int, float]:
        """For how long each of its actors has had a call open. Its own is guest 0."""
        busy, uncounted = {0: 0.0}, dict[int, float]()
        for call in self.open:
            if call["kind"] in CALL_NUMBERS:
                uncounted[call["guest"]] = max(uncounted.get(call["guest"], 0), call["seconds"])
        for total in self.totals:
            if total["kind"] in CALL_NUMBERS:
                guest = total["guest"]
                busy[guest] = busy.get(guest, 0) + total["busy"]
                if guest in uncounted:
                    uncounted[guest] = min(uncounted[guest], total["since_last"])
        return {guest: busy.get(guest, 0) + uncounted.get(guest, 0) for guest in busy | uncounted}

    @property
    def label(self) -> str:
        return f"{self.mesh}[{self.rank}]" if self.id else "the driver"

    @property
    def identity(self) -> str:
        return f"pid {self.pid}{f' on {self.host}' if self.host else ''}"

    @property
    def has_ended(self) -> bool:
        return self.phase in ("stopped", "dead")

    @property
    def condition(self) -> str:
        """Empty if it was not examined."""
        if self.process_state in STOPPED_STATES:
            return "stopped"
        if self.at_breakpoint:
            return "at a breakpoint"
        if self.cores is None:
            return ""
        if self.hogs_gil:
            return "holding the GIL"
        if self.runnable or self.cores >= _COMPUTING_CORES:
            return "computing"
        return "blocked on a disk or device" if self.process_state == "D" else "blocked"

    @property
    def main_stack(self) -> Stack:
        return self.threads[0] if self.threads else ()

    @functools.cached_property
    def stack(self) -> Stack:
        """Where its work is: on the main thread, unless that only runs the loop or waits for a thread."""
        main = self.main_stack
        if not only_waits(main):
            return main
        working = [thread for thread in self.threads[1:] if users_frames(thread) and not only_waits(thread)]
        if working and self.condition == "computing":
            return working[0]
        tasks = [task for task in self.tasks if users_frames(task)]
        counts = Counter(self.tasks_in(self.method) or tasks)
        return max(sorted(counts), key=counts.__getitem__, default=main)

    def awaits_in(self, method: str) -> bool:
        """Whether that async method has started, and no other holds up the loop."""
        return bool(self.tasks_in(method)) and only_waits(self.main_stack)

    def tasks_in(self, method: str) -> list[Stack]:
        return [task for task in self.tasks if any(frame.function == method for frame in users_frames(task))]

    @property
    def place(self) -> str:
        """The user's innermost line, or failing that any."""
        return next((frame.place for frame in self.stack if frame.owner == "user"), "") or next(
            (frame.place for frame in self.stack), ""
        )


@dataclass(eq=False)
class Call:
    id: int
    method: str
    stream: bool = False
    failed: bool = False
    behind: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)
    number: int = 0  # in a watched Ray job, whose calls are counted for each actor and method
    push: bool = False
    is_async: bool = False
    parent: int = 0
    seconds: float = 0  # since it was made
    pool: int = 0  # pools and queues count from 1
    queue: int = 0
    count: int = 0  # of a take
    key: str = ""
    key_holder: int = 0  # a worker of the member that it waits for

    @property
    def caller(self) -> int:
        return self.id >> _CALL_COUNT_BITS

    @property
    def title(self) -> str:
        return f"{self.method}(), {call_name(self.number or self.id)}"


@dataclass
class _SavedHost:
    name: str
    silent: bool
    age: float
    workers: list[Process]
    number: int = 0
    behind: str = ""
    keeps_records: bool = False
    loss: str = ""
    lost_for: float = 0


class SavedState(TypedDict, total=False):
    """The schema of state.json. Tests hold both of its writers to it: the agent, and `shoal watch`."""

    format: int
    time: float
    monotonic_ns: int
    ending: str | None
    driver: Process
    workers: list[Process]
    hosts: list[_SavedHost]
    calls: list[Call]
    pools: list[Pool]
    queues: list[Queue]
    examined_seconds: float
    notes: list[str]


@dataclass
class State:
    run: str
    condition: str  # running, ended, lost, or elsewhere
    ending: str | None
    error: str | None  # the exception with which the driver stopped its cluster
    time: float
    driver: Process
    workers: dict[int, Process]  # the ended ones first, in the order of their ends
    calls: dict[int, Call]  # oldest first
    examined_seconds: float
    notes: list[str] = field(default_factory=list)  # lines that follow a report
    hosts: dict[int, str] = field(default_factory=dict)  # all but the driver's, by number
    hosts_keeping_records: set[str] = field(default_factory=set)
    monotonic_ns: int = 0
    pools: list[Pool] = field(default_factory=list)
    queues: list[Queue] = field(default_factory=list)

    @classmethod
    def of(cls, run: str, condition: str, error: str | None, record: Mapping[str, Any]) -> State:
        workers = {worker.id: worker for worker in _workers_in(record.get("workers", ()))}
        hosts = record.get("hosts", ())
        workers |= {worker.id: worker for host in hosts for worker in _workers_on(host)}
        if hosts:
            by_end = sorted(workers.values(), key=lambda worker: -worker.seconds if worker.has_ended else 1)
            workers = {worker.id: worker for worker in by_end}
        calls = {call["id"]: _from_record(Call, call) for call in record.get("calls", ())}
        driver = Process.of(record.get("driver", {}))
        ending, taken = record.get("ending"), record.get("time", 0)
        examined, notes = record.get("examined_seconds", 0), record.get("notes", [])
        state = cls(run, condition, ending, error, taken, driver, workers, calls, examined, notes)
        state.hosts, state.monotonic_ns = _names_by_number(hosts), record.get("monotonic_ns", 0)
        state.hosts_keeping_records = {host["name"] for host in hosts if host.get("keeps_records")}
        state.pools = [_pool_of(pool) for pool in record.get("pools", ())]
        state.queues = [_queue_of(queue) for queue in record.get("queues", ())]
        # Members that a resize added began apart from their mesh.
        spawns: dict[Pool, int] = {}
        for _, worker in sorted(workers.items()):
            if pool := state.pool_of(worker):
                worker.spawn = spawns.setdefault(pool, worker.spawn)
        return state

    @functools.cached_property
    def latest(self) -> list[Process]:
        """The workers that have not been replaced, in the order of their meshes and ranks."""
        by_origin = {worker.origin: worker for _, worker in sorted(self.workers.items())}
        return [by_origin[origin] for origin in sorted(by_origin)]

    @functools.cached_property
    def outgoing(self) -> list[Process]:
        """Those that have been replaced, and have yet to end."""
        latest = set(self.latest)
        return [worker for worker in self.shown if worker not in latest]

    @functools.cached_property
    def current(self) -> list[Process]:
        """The latest, without the ones that have ended and are no longer their pool's."""
        return [
            w for w in self.latest if not (w.has_ended and self._is_expendable(w)) or self.member_of(w.id)
        ]

    @property
    def lasting_deaths(self) -> list[Process]:
        """Those that no restart has made good, and no pool will. In the order in which they came."""
        latest = set(self.latest)
        dead = (worker for worker in self.workers.values() if worker.phase == "dead")
        return [worker for worker in dead if worker in latest and not self._is_expendable(worker)]

    @functools.cached_property
    def shown(self) -> list[Process]:
        """The current ones, and the replaced ones that are still there."""
        latest = set(self.current)
        return sorted(
            (worker for worker in self.workers.values() if worker in latest or not worker.has_ended),
            key=lambda worker: (worker.origin, worker.id),
        )

    def is_steady(self, worker: Process) -> bool:
        """Whether it was in one call all through the examination, so that its stack is that call's."""
        return bool(worker.open_calls) and worker.call_seconds >= self.examined_seconds

    def among(self, ids: Iterable[int]) -> list[Process]:
        return [self.workers[worker] for worker in ids if worker in self.workers]

    def process(self, number: int) -> Process | None:
        return self.workers.get(number) if number else self.driver

    def pool_of(self, worker: Process) -> Pool | None:
        return self._pools_by_origin.get(worker.origin)

    def member_of(self, worker: int) -> Member | None:
        return self._members_by_worker.get(worker)

    def has_made_calls(self, call: Call) -> bool:
        return call.id in self._parents

    def next_call_on(self, worker: Process) -> Call | None:
        """Streams are passed over, since they may only be waiting for their reader."""
        return self._next_calls.get(worker.id)

    def pool_awaited_by(self, call: Call) -> Pool | None:
        """If it lacks nothing but a member."""
        is_in_line = not (call.missing or call.finished or call.behind)
        return self.pools[call.pool - 1] if is_in_line and 0 < call.pool <= len(self.pools) else None

    def queue_of(self, call: Call) -> Queue | None:
        return self.queues[call.queue - 1] if 0 < call.queue <= len(self.queues) else None

    def other_end_of(self, call: Call) -> QueueEnd | None:
        """What a put or a take waits for."""
        queue = self.queue_of(call)
        return (queue.puts if call.count else queue.takes) if queue else None

    def users_of(self, end: QueueEnd) -> list[Process]:
        """Those that have used it or are in their places, and the other members of their pools."""
        origins = set(end.origins)
        pools = {self._pools_by_origin.get(origin) for origin in origins} - {None}
        workers = [one for one in self.current if one.origin in origins or self.pool_of(one) in pools]
        return [*workers, self.driver] if 0 in origins else workers

    def _is_expendable(self, worker: Process) -> bool:
        pool = self.pool_of(worker)
        return pool is not None and not pool.failure

    @functools.cached_property
    def _pools_by_origin(self) -> dict[int, Pool]:
        return {origin: pool for pool in self.pools for origin in pool.origins}

    @functools.cached_property
    def _members_by_worker(self) -> dict[int, Member]:
        return {worker: member for pool in self.pools for member in pool.members for worker in member.workers}

    @functools.cached_property
    def _parents(self) -> set[int]:
        return {call.parent for call in self.calls.values()}

    @functools.cached_property
    def _next_calls(self) -> dict[int, Call]:
        found: dict[int, Call] = {}
        for call in reversed(self.calls.values()):
            found |= dict.fromkeys(() if call.stream else call.missing, call)
        return found


def call_name(call: int) -> str:
    caller, count = divmod(call, 1 << _CALL_COUNT_BITS)
    return f"call {f'{caller}.' if caller else ''}{count}"


def names(processes: Iterable[Process]) -> str:
    """As in "trainer[0-3,7] and reward[1]". What would not fit on a line is counted."""
    ranks: dict[str, set[int]] = {}
    for process in processes:
        ranks.setdefault(process.mesh, set()).add(process.rank)
    meshes = list(ranks)
    named = [f"{mesh}[{_ranges(ranks[mesh])}]" if mesh else "the driver" for mesh in meshes[:_MOST_MESHES]]
    more = sum(len(ranks[mesh]) for mesh in meshes[_MOST_MESHES:])
    return " and ".join([*named, f"{more:,} more"] if more else named)


def _pool_of(record: Mapping[str, Any]) -> Pool:
    return _from_record(Pool, {**record, "members": [_from_record(Member, one) for one in record["members"]]})


def _queue_of(record: Mapping[str, Any]) -> Queue:
    return _from_record(
        Queue, {**record, **{end: _from_record(QueueEnd, record[end]) for end in ("puts", "takes")}}
    )


def _workers_in(records: Iterable[Mapping[str, Any]]) -> Iterator[Process]:
    frames = Frames()
    return (Process.of(record, frames) for record in records)


def _names_by_number(hosts: Iterable[Mapping[str, Any]]) -> dict[int, str]:
    return {host.get("number", place): host["name"] for place, host in enumerate(hosts, 1)}


def _workers_on(host: Mapping[str, Any]) -> Iterator[Process]:
    for worker in _workers_in(host["workers"]):
        worker.host, worker.is_silent = host["name"], host["silent"]
        worker.seconds += host["age"]
        worker.behind = host.get("behind", "")
        if "loss" in host and not worker.has_ended:
            worker.phase, worker.detail, worker.seconds = "dead", host["loss"], host.get("lost_for", 0)
        yield worker


def users_frames(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if frame.owner == "user"]


def only_waits(stack: Stack) -> bool:
    return not stack or (stack[0].owner == "library" and stack[0].file.endswith(_WAITING_FILES))


def _ranges(ranks: set[int]) -> str:
    spans = ranges_of(ranks)
    shown = ",".join(spans[:_MOST_RANGES])
    return f"{shown} and {len(ranks) - len(numbers_in(shown))} more" if spans[_MOST_RANGES:] else shown


def _from_record(kind: type[T], record: Mapping[str, Any]) -> T:
    """Passes over keys that a later Shoal may add."""
    known = kind.__annotations__
    if record.keys() <= known.keys():
        return kind(**record)
    return kind(**{key: value for key, value in record.items() if key in known})
