"""What a workload needs from a system. Each module named in `SYSTEMS` has a class `Group` that gives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from benchmarks.actor import Rows

SYSTEMS = {
    "shoal": "benchmarks.systems.shoal_mesh",
    "ray": "benchmarks.systems.ray_actors",
    "ray-graph": "benchmarks.systems.ray_graph",
    "monarch": "benchmarks.systems.monarch_mesh",
    "limit": "benchmarks.systems.limit",
}
PEERS = ("ray", "ray-graph", "monarch")

Relay = tuple[Callable[[], list[int]], Callable[[], list[int]]]
"""One function refills the sources, and the other hands their rows over. Each returns the totals."""


class Group(Protocol):
    """A freshly started system with one `Probe` in each of its workers.

    Methods that return a function do their set-up first; only the function is timed.
    """

    def pids(self) -> list[int]:
        """Calls every worker, and so waits until all are up."""

    def call_one(self) -> Callable[[], object]:
        """An empty call to the only worker, and the wait for its result."""

    def call_all(self) -> Callable[[], object]:
        """An empty call to every worker, and the wait for all results."""

    def pipeline(self, calls: int) -> Callable[[], object]:
        """That many empty calls to the only worker, sent without waiting, then every result."""

    def scatter(self, like: Rows) -> Callable[[Rows], list[int]]:
        """Cuts a batch evenly by rows, and returns each rank's `Probe.total`."""

    def send(self, method: str) -> Callable[[object], object]:
        """A call to that method of the only worker, with one argument, and the wait for its result."""

    def compute_all(self, seconds: float) -> Callable[[], object]:
        """Has every worker use that much CPU time, and waits for all."""

    def relay(self, shape: tuple[int, int]) -> Relay:
        """The first half of the workers each hold rows of that shape, for the second half to total."""

    def kill_one(self) -> None:
        """Has a worker send itself SIGKILL in a call, and waits for that call's error."""

    def restart(self) -> None:
        """Replaces every worker."""

    def hang(self) -> list[str]:
        """Leaves one worker spinning and the others asleep. Returns a command that explains that."""

    def stop(self) -> None: ...
