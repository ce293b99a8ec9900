"""What each of a mesh's workers is doing."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Phase: TypeAlias = Literal[
    "waiting", "preparing", "importing", "constructing", "idle", "running", "stopped", "dead"
]


@dataclass(frozen=True)
class WorkerStatus:
    rank: int
    host: str | None
    pid: int | None
    phase: Phase
    seconds: float
    """In this phase."""
    detail: str
    """What it waits for, the method that it runs, or why it died."""
