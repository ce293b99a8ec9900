"""Ray's compiled graphs, over the same actors as plain Ray."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.dag.input_node import InputNode
from ray.dag.output_node import MultiOutputNode

from benchmarks.systems import ray_actors

if TYPE_CHECKING:
    from benchmarks.actor import Rows

SMALL_BUFFER = 4096
WINDOW = 100  # calls in flight; with 1,000 each call takes more than twice as long


class Group(ray_actors.Group):
    def call_one(self) -> Callable[[], object]:
        execute = self._compile_empty(in_flight=1)
        return lambda: execute(b"").get()

    def call_all(self) -> Callable[[], object]:
        execute = self._compile_empty(in_flight=1)
        return lambda: ray.get(execute(b""))

    def pipeline(self, calls: int) -> Callable[[], object]:
        execute = self._compile_empty(in_flight=WINDOW)
        windows = [range(min(WINDOW, calls - sent)) for sent in range(0, calls, WINDOW)]
        return lambda: [ref.get() for window in windows for ref in [execute(b"") for _ in window]]

    def scatter(self, like: Rows) -> Callable[[Rows], list[int]]:
        size = len(self._actors)
        with InputNode() as rows:
            nodes = [actor.total_of_part.bind(rows, rank, size) for rank, actor in enumerate(self._actors)]
        execute = MultiOutputNode(nodes).experimental_compile(_max_inflight_executions=1).execute
        return lambda batch: ray.get(execute(batch))

    def _compile_empty(self, in_flight: int) -> Any:
        with InputNode() as token:
            nodes = [actor.empty.bind(token) for actor in self._actors]
        graph = MultiOutputNode(nodes) if len(nodes) > 1 else nodes[0]
        return graph.experimental_compile(
            _buffer_size_bytes=SMALL_BUFFER, _max_inflight_executions=in_flight
        ).execute
