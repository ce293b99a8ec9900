"""What the doctor can conclude."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..records.state import Call, Process

# From the most telling to the least.
KINDS = (
    "died",
    "silent-host",
    "deadlock",
    "breakpoint",
    "stopped",
    "abandoned",
    "skipped-collective",
    "different-collectives",
    "fetching",
    "gil",
    "unresponsive",
    "blocked-loop",
    "late-for-collective",
    "stuck-member",
    "awaiting-weights",
    "starved",
    "queue-full",
    "key-held",
    "straggler",
    "starting",
    "in-collective",
    "pool-full",
    "busy",
    "driver",
    "progressing",
    "ended",
)


@dataclass(frozen=True)
class Verdict:
    kind: str
    text: str
    suspects: Sequence[Process] = ()
    call: Call | None = None
