"""Sources and targets as two Shoal meshes."""

from typing import Any

import shoal
from benchmarks.weights.workloads import Setup


class TwoMeshes:
    def __init__(self, setup: Setup, actor: Any) -> None:
        self.setup = setup
        self._cluster = shoal.start()
        self._source = self._cluster.spawn(actor, setup.sources, name="source")(setup, True)
        self._target = self._cluster.spawn(actor, setup.targets, name="target")(setup, False)

    def change(self, step: int) -> None:
        self._on_both("change", step)

    def check(self) -> None:
        self._target.all("check")().result()

    def close(self) -> None:
        self._cluster.stop()

    def _on_both(self, method: str, *args: object) -> list[list[Any]]:
        futures = [mesh.all(method)(*args) for mesh in (self._source, self._target)]
        return [future.result() for future in futures]
