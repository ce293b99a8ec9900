"""The native core, as src/bindings exposes it."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict, overload

# Row plans and copies

Runs: TypeAlias = list[tuple[int, int, int]]  # piece, start, count
Share: TypeAlias = tuple[Runs, int]  # one group's rows, and how many of the last are padding
Array: TypeAlias = tuple[int, int, Sequence[int], Sequence[int]]  # address, element size, shape, byte strides
Gather: TypeAlias = tuple[list[Array], Runs | None]  # with no runs, the one array whole

class Uneven(enum.Enum):
    allow = ...
    pad = ...
    error = ...

def cut(rows: int, groups: int, uneven: Uneven, together: int, cost: list[float] | None) -> list[Share]: ...
def join(shares: Sequence[Share], yielded: Sequence[int], /) -> Runs: ...
def select(column: Runs, wanted: Runs, /) -> Runs: ...
def gather(contiguous_target: Array, source: Gather, /) -> None: ...

# Payloads

INLINE_BYTES: int

class BlobWatch:
    def is_over(self) -> bool: ...

def fetch(wanted: Sequence[tuple[Blob, Sequence[tuple[int, int]]]], /) -> None:
    """Brings these parts, each an offset and a size, to this host."""

class Blob:
    is_here: bool
    def open_unfetched(self) -> tuple[bytearray, list[Any], list[int]] | None:
        """Its pickle, its arrays and their offsets, if it is worth it. Read no array before fetch()."""

    def watch(self) -> BlobWatch:
        """Tells when no process holds the blob any more, if it is larger than INLINE_BYTES."""

    def __len__(self) -> int: ...
    def load(self, sole_reader: bool = False) -> Any:
        """With `sole_reader`, large arrays are the blob's own bytes; otherwise they are copied on write."""

def dump_plain(node: Node, value: object) -> Blob | None:
    """None unless the value is made of built-in types alone."""

def pack(node: Node, pickle: bytes, arrays: list[Gather], /) -> Blob: ...
def address_of(contiguous: memoryview, /) -> int: ...

# Calling

class CallKind(enum.Enum):
    method = ...
    stream = ...
    constructor = ...
    guest_constructor = ...
    push = ...

class Cause(enum.Enum):
    raised = ...
    died = ...
    cancelled = ...
    stopped = ...

class Failure:
    is_handled: bool  # any other attribute counts as reading it
    """Reading any field means that the failure will not be printed as unread."""

    cause: Cause
    text: str
    details: str
    exception: Blob
    rank: int
    signal: int
    exit_code: int
    host_lost: bool

class Call:
    id: int
    def is_on(self, node: Node, /) -> bool: ...
    def wait(self, timeout: float | None) -> bool: ...
    def values(self, timeout: float | None) -> list[Any] | None:
        """One for each group; None if the call failed or the time ran out."""

    def failure(self) -> Failure | None: ...
    def explain(self) -> str: ...
    def results_elsewhere(self) -> list[Blob]: ...
    def refuse_waiting_on_self(self) -> None: ...
    def cancel(self) -> bool: ...
    def hush(self) -> None:
        """What it raises is not printed."""

    def abandon(self, forgive: bool = False) -> None:
        """A stop will not wait for it. If it is forgiven, its error does not fail the program either."""

    def wait_for_item(self, block: bool) -> bool:
        """True once there is an item to take, or there will be no more."""

    def take_item(self) -> Blob | None: ...
    def close_stream(self) -> None: ...

class Watcher:
    def fileno(self) -> int: ...
    def watch(self, call: Call, token: int, /) -> None: ...
    def take_ready(self, timeout: float | None, among: Call | None = None) -> list[int]:
        """With one of the calls, the time counts as waiting for a result."""

class ChannelEvent(enum.Enum):
    connected = ...
    pushed = ...
    received = ...
    closed = ...

class Route:
    def submit_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Call | None:
        """None, with nothing sent, unless the arguments are made of built-in types alone."""

    def submit(
        self, arguments: Blob, pieces_by_rank: list[list[Blob]], inputs: list[Call], packing_ns: int, /
    ) -> Call: ...

class Span:
    id: int

class Node:
    def begin_span(self, name: bytes, guest: int, parent: int, /) -> Span: ...
    def end_span(self, span: Span, raised: bool, /) -> None: ...
    def route(
        self,
        kind: CallKind,
        method: str,
        targets: list[tuple[int, int, bool]],
        one_group: bool,
        deadline_ns: int,
        sources: int,
        awaits_only_pushes: bool,
        guest: int,
        guest_name: str,
        /,
    ) -> Route:
        """A target is a worker, its group, and whether it answers."""

    def find_mesh(self, name: str, /) -> Any: ...
    def note_channel(self, event: ChannelEvent, channel: str, handle: bytes, version: int, /) -> None: ...
    def find_version(self, channel: str, /) -> int: ...
    def memory_usage(self) -> tuple[int, int, int]:
        """This process's bytes of the arena: in use, pooled, and ever allocated."""

Command: TypeAlias = tuple[list[bytes], list[bytes], bytes]  # arguments, environment, directory

Preparation: TypeAlias = tuple[Command, str]  # with what it is doing
# The worker's command; its interpreter, and what builds that if it is missing; and its fork server.
Launch: TypeAlias = tuple[Command, bytes, Preparation | None, Preparation | None, int]

PROTOCOL: int

def interfaces() -> list[tuple[str, str]]:
    """The name and address of each that is up."""

class Settings(TypedDict):
    """The same on every host of a run."""

    memory_limit: int
    grace_ns: int
    stall_ns: int
    stall_reporter: Command
    fold_output: bool

class Relay:
    def __init__(
        self,
        agent_socket: int,
        host: int,
        folder: bytes,
        package: bytes,
        settings: Settings,
        fds: dict[str, int],
        /,
    ) -> None: ...
    def next_wanted_host(self) -> tuple[int, str, int] | None:
        """Its number, address and port. None once this host's part in the run is over."""

    def add_peer(self, host: int, fd: int, patience_ns: int, /) -> None: ...
    def give_up_on(self, host: int, why: str, /) -> None: ...
    def close(self) -> str:
        """What went wrong, if anything."""

class StopScope:
    """The calls that a stop waits for."""

class Driver(Node):
    def __init__(
        self,
        agent_socket: int,
        stack_file: int,
        host: str,
        folder: bytes,
        package: bytes,
        settings: Settings,
        /,
    ) -> None: ...
    def add_host(
        self, name: str, address: str, port: int, patience_ns: int, fds: dict[str, int], /
    ) -> int: ...
    def loss_of(self, host: int, /) -> str: ...
    def spawn(self, mesh: str, launches: list[Launch], gone: list[int], reason: str, /) -> list[int]:
        """The workers start once those in `gone` are, and give `reason` for the wait."""

    def respawn(
        self, old: list[int], launches: list[Launch], gone: list[int], reason: str, /
    ) -> list[int]: ...
    def publish(self, mesh: str, workers: Sequence[int], handle: Blob, /) -> None: ...
    def withdraw(self, mesh: str, /) -> None: ...
    def is_taken(self, mesh: str, /) -> bool: ...
    def workers(self) -> list[int]: ...
    def channels(self) -> list[tuple[str, bytes, bool]]:
        """The open ones, with their handles and whether they were pushed. The latest pushed is last."""

    def scope_of(self, workers: Sequence[int], guest: int, /) -> StopScope: ...
    def wait_for_calls(self, scope: StopScope, timeout: float, /) -> bool: ...
    def backlog(self, scope: StopScope, /) -> tuple[int, int, list[str]]:
        """How many calls are left, how many of those were made before the stop, and the oldest in words."""

    def unread_errors(self) -> list[tuple[str, Failure | None]]:
        """Each with its Failure, if this process can still read that."""

    def note_closing(self) -> None: ...
    def stop(self, workers: Sequence[int], /) -> None: ...
    def wait_until_gone(self, workers: Sequence[int], timeout: float | None = None) -> None: ...
    def close(self) -> None: ...

# Serving

class Phase(enum.Enum):
    constructing = ...
    shutting_down = ...
    exiting = ...

class WorkKind(enum.Enum):
    start = ...
    resume = ...
    close = ...
    stop = ...

class WorkItem:
    kind: WorkKind
    items: int
    # A work of the kind `stop` has none of the rest.
    call: int
    call_kind: CallKind
    method: str
    guest: int
    answers: bool
    may_stop_early: bool
    is_given_up: bool
    def take_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def take_extras(self) -> tuple[list[Blob], list[list[Blob]]] | None:
        """This rank's pieces, and the results of the calls that feed this one."""

    def note_packing(self, nanoseconds: int, /) -> None: ...
    def send_result(self, value: Blob, /) -> None: ...
    def send_item(self, item: Blob, /) -> None: ...
    def send_error(self, summary: str, traceback: str, exception: Blob, /) -> None: ...
    def set_fetching(self, fetches: bool, /) -> None: ...
    def free_a_descriptor(self) -> None: ...
    def begin_step(self) -> None: ...
    def end_step(self) -> None: ...

class Worker(Node):
    def __init__(self, id: int, origin: int, memory_limit: int, fds: list[int], /) -> None: ...
    def serve_simple_calls(self, actor: object) -> tuple[WorkItem, tuple[Any, BaseException | None] | None]:
        """Returns the first work that needs Python, with its value or error if the method has run."""

    def wait_for_work(self) -> WorkItem: ...
    def take_work(self) -> WorkItem | None: ...
    def work_fd(self) -> int: ...
    def enter(self, phase: Phase, /) -> None: ...
    def note_failed_hook(self) -> None: ...
    def note_shutdown_hook(self) -> None: ...
    def set_at_breakpoint(self, paused: bool, /) -> None: ...
    def defer_sigterm(self) -> None: ...
    def stack_file(self) -> int: ...
    def close(self) -> None: ...

# Weights. src/shoal/transfer has the steps of a push. Those that take seconds return False if they need more.

Sizes: TypeAlias = tuple[int, ...]
Kind: TypeAlias = tuple[str, int, Sizes, tuple[tuple[Sizes, Sizes], ...]]  # dtype, its size, shape, boxes
Table: TypeAlias = tuple[list[str], list[int], list[int]]  # names, kinds, ties
Holding: TypeAlias = tuple[str, int, Sequence[Kind]]  # label, table, kinds
# Tensor; the source's shard and the offset in it; the same for the target; extent, dtype and bytes.
Segment: TypeAlias = tuple[int, int, list[int], int, list[int], list[int], str, int]
Remote: TypeAlias = tuple[int, int, str, float]  # a socket to take over; its host, address and `lost_after`
Peer: TypeAlias = tuple[str, EndMemory | Remote, int]  # label, the way to it, and a receiver's layout

NO_TENSOR: int

class Plan:
    def __init__(
        self,
        tables: list[Table],
        source_name: str,
        sources: list[Holding],
        targets: list[Holding],
        is_source: bool,
        index: int,
        /,
    ) -> None: ...
    def replicas(self) -> list[tuple[int, int, int]]:
        """A source's shards that others hold too: a key, the tensor's row in its table, and which shard."""

    def compare(self, samples_by_source: list[bytes], /) -> str:
        """A line about two sources that disagree, or nothing."""

    def faults(self) -> list[str]: ...
    def own_tensors(self) -> list[tuple[int, int]]: ...
    def segments(self, source: int, target: int, most_bytes: int, /) -> list[Segment]: ...

class EndMemory:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, pid: int, fd: int, token: int, /) -> None: ...
    def address(self) -> tuple[int, int, int]: ...
    def close(self) -> None: ...

class CopyEngine:
    def begin(
        self,
        own: EndMemory,
        senders: list[Peer],
        receivers: list[Peer],
        series: int,
        number: int,
        spans_hosts: bool,
        /,
    ) -> None: ...
    def bind(self, tensor: int, shards: list[Array], /) -> None: ...
    def next_tensor(self) -> int: ...
    def move(self, end: int, threads: int, seconds: float, /) -> bool: ...
    def bytes_moved(self) -> int: ...
    def give_up(self, reason: str, /) -> None: ...
    def post_samples(self, samples: bytes, /) -> None: ...
    def wait_for_samples(self, seconds: float, /) -> list[bytes] | None: ...
    def latest_version(self) -> int: ...
    def all_borrow(self) -> bool: ...
    def laggards(self) -> str: ...

class Sender(CopyEngine):
    def __init__(self, plan: Plan, deltas: bool, ring_bytes: int, /) -> None: ...
    def offer(self, version: int, on_devices: list[int], about_devices: bytes, /) -> None: ...
    def start(self, seconds: float, /) -> bool: ...
    def finish(self, seconds: float, /) -> bool: ...

class Receiver(CopyEngine):
    def __init__(self, plan: Plan, ring_bytes: int, /) -> None: ...
    def wait_for_offers(self, seconds: float, /) -> bool: ...
    def about_devices(self) -> list[bytes]: ...
    def accept(self, version: int, untouched: bool, borrows_from_devices: bool, /) -> None: ...
    def start(self, seconds: float, /) -> bool: ...
    def reads_in_place(self) -> bool: ...
    def finish(self) -> None: ...

def find_overlap(arrays: list[Array], /) -> tuple[int, int] | None: ...
def sample_places(elements: int, /) -> list[int]: ...
def sample(array: Array, /) -> int:
    """A digest of the elements at those places."""

def checksum(array: Array, /) -> int: ...
def shared_file(size: int, /) -> int:
    """A descriptor of new shared memory, whose pages are reserved."""

# This machine

def usable_cpus() -> int: ...
def room_for_threads(pid: int, /) -> tuple[int, str] | None:
    """How many more that process may start under its nearest limit, and that limit in words."""

def die_with(parent: int, /) -> bool: ...

# Processes that have no agent

def describe_process(pid: int, stack_file: int | None, package: str, /) -> str:
    """As JSON, with the keys of state.json. With its stack file it is examined, which takes a moment."""

class DeathReporter:
    """For a process that descends from `ancestor`."""

    def __init__(self, ancestor: int, package: str, /) -> None: ...
    def look(self) -> None:
        """Every few seconds, so that an old out-of-memory kill does not explain a new death."""

    def death_cause(
        self,
        *,
        pid: int,
        signal: int,
        code: int,
        peak_bytes: int,
        method: str,
        call: int,
        open_calls: int,
        seconds: float,
        errors: list[str],
        quiet_seconds: float,
        crash: str,
        shortage: str,
        how: str,
    ) -> str:
        """`seconds` is the time in or since that call, and `crash` what faulthandler wrote."""

# Signals and messages

STACK_SIGNAL: int
INTERRUPT_SIGNAL: int
RUNS_PYTHON: str

def new_stack_file() -> int: ...
def note_gil_on_stack_requests(file: int, /) -> None: ...
def bound_sigterm(grace_ns: int, /) -> None:
    """Passes only the first SIGTERM on to Python's handler, and kills this process that long after it."""

def got_sigterm() -> bool: ...
def swap_handler(signal: int, handler: Callable[..., object], /) -> None:
    """As signal.signal(), but the native handler stays."""

def fail_at_exit(status: int, /) -> None:
    """In place of a status of 0."""

def shortage_behind(message: str, /) -> str:
    """The limit on threads or descriptors that an error shows this process to have met, or nothing."""

def printable(text: bytes, /) -> str: ...
def report(line: str, /) -> None:
    """Prints one of Shoal's own messages, and never blocks."""
