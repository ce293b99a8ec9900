"""Tensors that engines return, which stay on their hosts until they are needed."""

from __future__ import annotations

from typing import Any

from areal.infra.rpc import rtensor

import shoal

from ._engines import NODE, Engines


class _Results(rtensor.HttpRTensorBackend):  # type: ignore[misc]
    """The driver's side of RTensors: a Future for each. Those of AReaL's own servers are left to HTTP.

    Asking the producer when a tensor is needed could deadlock: it may be in a collective with the reader.
    """

    def __init__(self) -> None:
        super().__init__()
        self._futures: dict[str, shoal.Future[Any]] = {}

    def keep(self, worker: shoal.Mesh[Engines], result: Any) -> Any:
        for shard in rtensor.RTensor.collect_shards(result).get(NODE, ()):
            self._futures[shard] = worker.one(Engines.hand_over)(shard)
        return result

    def as_arguments(self, value: Any) -> Any:
        """Puts a marker in each RTensor's place, so that the tensor goes from worker to worker."""
        if isinstance(value, rtensor.RTensor) and value.shard.node_addr == NODE:
            return shoal.after(self._future(value.shard)) if value.data.is_meta else value.data
        if isinstance(value, dict | list | tuple) and rtensor.RTensor.collect_shards(value):
            if isinstance(value, dict):
                return {key: self.as_arguments(item) for key, item in value.items()}
            return (list if isinstance(value, list) else tuple)(map(self.as_arguments, value))
        return value

    def fetch(self, shards: list[Any]) -> list[Any]:
        others = iter(super().fetch([shard for shard in shards if shard.node_addr != NODE]))
        return [self._future(s).result() if s.node_addr == NODE else next(others) for s in shards]

    async def delete(self, node_addr: str, shard_ids: list[str]) -> None:
        if node_addr != NODE:
            await super().delete(node_addr, shard_ids)
        for shard in shard_ids:
            self._futures.pop(shard, None)

    def _future(self, shard: Any) -> shoal.Future[Any]:
        if shard.shard_id not in self._futures:
            raise shoal.Error(f"the RTensor {shard.shard_id} is used after clear_batches() freed it")
        return self._futures[shard.shard_id]


results = _Results()
