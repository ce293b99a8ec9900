"""A source and a target in the same process, for the machine's limits."""

from benchmarks.weights.stores import Store
from benchmarks.weights.workloads import Setup


class OneProcess:
    def __init__(self, setup: Setup) -> None:
        self._source, self._target = Store(setup, True), Store(setup, False)

    def change(self, step: int) -> None:
        self._source.change(step)
        self._target.change(step)

    def check(self) -> None:
        self._target.check()

    def close(self) -> None:
        pass
