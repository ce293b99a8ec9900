"""The figures of a run's pools and queues, for status, the summary, the metrics and the dashboard."""

from dataclasses import asdict, dataclass

from shoal._util.words import byte_size, counted, table

from ..doctor.members import trouble_of
from ..doctor.pace import Pace
from ..records.serving import Pool
from ..records.state import State, names

_TROUBLES = {"silent-host": "silent", "stopped": "frozen", "blocked-loop": "blocked", "stuck-member": "stuck"}


@dataclass(frozen=True)
class PoolFigures:
    name: str
    condition: str  # open, closed or failed
    size: int
    serving: int
    starting: int
    leaving: int
    running: int
    waiting: int
    finished: int
    keys: int
    replaced: int
    stuck: int
    note: str  # why it failed, or the member that is stuck, or else the busiest


@dataclass(frozen=True)
class QueueFigures:
    name: str
    condition: str  # open or closed
    items: int
    most_items: int
    bytes: int
    most_bytes: int
    waiting_puts: int
    waiting_takes: int
    put: int
    taken: int
    lost: int


def pools_of(state: State) -> list[PoolFigures]:
    """Of closed ones that share a name, only the last."""
    pace = Pace(state)
    last = {pool.name: pool for pool in state.pools}
    return [
        _figures_of(state, pace, pool) for pool in state.pools if not pool.closed or last[pool.name] is pool
    ]


def queues_of(state: State) -> list[QueueFigures]:
    """Of those that have had one name, only the last."""
    return [
        QueueFigures(
            name=queue.name,
            condition="closed" if queue.closed else "open",
            items=queue.items,
            most_items=queue.most_items,
            bytes=queue.bytes,
            most_bytes=queue.most_bytes,
            waiting_puts=queue.puts.waiting,
            waiting_takes=queue.takes.waiting,
            put=queue.puts.items,
            taken=queue.takes.items,
            lost=queue.lost,
        )
        for queue in {queue.name: queue for queue in state.queues}.values()
    ]


def as_json(state: State) -> dict[str, object]:
    return {"pools": list(map(asdict, pools_of(state))), "queues": list(map(asdict, queues_of(state)))}


def tables_of(state: State) -> list[str]:
    """Each after an empty line."""
    tables = []
    if pools := pools_of(state):
        counts = (
            "size",
            "serving",
            "starting",
            "leaving",
            "running",
            "waiting",
            "finished",
            "keys",
            "replaced",
        )
        rows = [[_titled(pool), *(f"{getattr(pool, key):,}" for key in counts), pool.note] for pool in pools]
        tables += ["", table([["POOL", *map(str.upper, counts), "NOTE"], *rows])]
    if queues := queues_of(state):
        heading = ["QUEUE", "ITEMS", "BYTES", "WAITING PUTS", "WAITING TAKES", "PUT", "TAKEN", "LOST"]
        tables += ["", table([heading, *map(_row_of, queues)])]
    return tables


def _titled(one: PoolFigures | QueueFigures) -> str:
    return one.name if one.condition == "open" else f"{one.name} ({one.condition})"


def _row_of(queue: QueueFigures) -> list[str]:
    counts = queue.waiting_puts, queue.waiting_takes, queue.put, queue.taken, queue.lost
    return [
        _titled(queue),
        f"{queue.items:,} of {queue.most_items:,}",
        f"{byte_size(queue.bytes)} of {byte_size(queue.most_bytes)}",
        *(f"{count:,}" for count in counts),
    ]


def _figures_of(state: State, pace: Pace, pool: Pool) -> PoolFigures:
    troubles = [found for member in pool.members if (found := trouble_of(state, pace, pool, member))]
    busiest = max(pool.members, key=lambda member: member.running + member.waiting, default=None)
    if pool.failure:
        note = pool.failure.partition("\n")[0]
    elif troubles:
        note = f"{_TROUBLES[troubles[0].kind]}: {names(one for found in troubles for one in found.suspects)}"
    elif unfed := [worker for member in pool.members_in("awaiting-weights") for worker in member.workers]:
        note = f"waiting for weights: {names(state.among(unfed))}"
    elif busiest and (calls := busiest.running + busiest.waiting):
        note = f"busiest: {names(state.among(busiest.workers))}, with {counted(calls, 'call')}"
    else:
        note = ""
    return PoolFigures(
        name=pool.name,
        condition="failed" if pool.failure else "closed" if pool.closed else "open",
        size=pool.size,
        serving=len(pool.members_in("serving")),
        starting=pool.starting,
        leaving=len(pool.members_in("leaving")),
        running=sum(member.running for member in pool.members),
        waiting=pool.waiting,
        finished=pool.finished,
        keys=pool.keys,
        replaced=pool.replaced,
        stuck=len(troubles),
        note=note,
    )
