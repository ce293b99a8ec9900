"""How the doctor speaks of processes and calls."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from shoal._util.words import counted, first_few

from ..records.state import STARTING, Call, Process, State, call_name, names

T = TypeVar("T")

_MOST_PIDS = 8
_MOST_HOSTS = 4


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The smallest group first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=len)


def whereabouts(process: Process) -> Hashable:
    """Equal for ranks that do the same. Ranks that compute are caught at different lines of it."""
    if process.condition == "computing":
        return process.condition, tuple(frame.function for frame in process.stack if frame.owner == "user")
    return process.condition, process.stack


def out_of_reach(silent: Sequence[Process]) -> str:
    """Where workers are whose hosts do not answer. A host behind a silent one is not blamed."""
    own = list(dict.fromkeys(worker.host for worker in silent if not worker.behind))
    blockers = list(dict.fromkeys(worker.behind for worker in silent if worker.behind))
    hosts = ", ".join(first_few(list(dict.fromkeys(own + blockers)), _MOST_HOSTS))
    place = " or ".join(["on"] * bool(own) + ["behind"] * bool(blockers))
    return f"{place} {hosts}, where Shoal does not answer"


def is_doing(group: Sequence[Process]) -> str:
    first = group[0]
    if first.phase in STARTING:
        doing = f"waiting {first.detail}" if first.phase == "waiting" else first.phase
    elif first.waiting_for and first.id:
        doing = f"waiting for {call_name(first.waiting_for)}"
    else:
        doing = first.condition or ("busy" if first.open_calls or not first.id else "idle")
    return f"{are(group)} {doing}{at(first)}"


def are(group: Sequence[Process]) -> str:
    past = group[0].has_ended
    return f"{names(group)} {('were' if past else 'are') if group[1:] else ('was' if past else 'is')}"


def at(process: Process) -> str:
    return f" at {process.place}" if process.place else ""


def capital(text: str) -> str:
    """A mesh's name stays as it is."""
    return "The" + text[3:] if text.startswith("the driver") else text


def awaited_in(state: State, call: Call) -> str:
    """To follow "waits for"."""
    if queue := state.queue_of(call):
        wanted = f"{counted(call.count, 'item')} from" if call.count else "room in"
        return f"{wanted} queue '{queue.name}'"
    if pool := state.pool_awaited_by(call):
        holder = state.process(call.key_holder) if call.key_holder else None
        who = f"{holder.label}, which holds key {call.key}," if holder else f"a member of pool '{pool.name}'"
        return f"{who} to take {call.method}()"
    missing = state.among(call.missing)
    return f"{call.method}(){f' on {names(missing)}' if missing else ''}"


def resuming(stopped: Sequence[Process]) -> str:
    host = stopped[0].host
    pids = " ".join(str(worker.pid) for worker in stopped[:_MOST_PIDS] if worker.host == host)
    return f"To continue{host and f', on {host}'}: kill -CONT {pids}"
