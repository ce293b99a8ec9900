"""TransferQueue, with its default storage. Its metrics are off, and it has no other telemetry."""

import asyncio
import time
from functools import partial

import numpy as np
import torch
import transfer_queue
from omegaconf import OmegaConf
from tensordict import TensorDict

from benchmarks.serving import queues, with_ray
from benchmarks.serving.queues import GROUP, Item, Load

# Without polling, a take that comes early puts the controller to sleep for five seconds.
SETTINGS = {"metrics": {"enabled": False}, "controller": {"polling_mode": True}}
PARTITION = "items"


class End:
    def __init__(self) -> None:
        transfer_queue.init()
        self._client, self._loop = transfer_queue.get_client(), asyncio.new_event_loop()

    def put(self, load: Load, way: str) -> None:
        tables = map(_table, load.groups())
        if way == "put":
            for table in tables:
                self._client.put(table, partition_id=PARTITION)
            return

        async def keep_putting() -> None:
            for table in tables:
                await self._client.async_put(table, partition_id=PARTITION)

        self._loop.run_until_complete(
            asyncio.wait([self._loop.create_task(keep_putting()) for _ in range(4)])
        )

    def take(self, load: Load, way: str) -> int:
        fields, total = list(next(load.items())), 0
        for _ in range(load.count // GROUP):
            while not (rows := self._client.get_meta(fields, GROUP, PARTITION, task_name="train")).size:
                time.sleep(with_ray.POLL_SECONDS)
            table = self._client.get_data(rows)
            columns = [table[field] for field in fields if field != "reward"]
            total += sum(int((column.values() if column.is_nested else column).sum()) for column in columns)
            self._client.clear_samples(rows)
        return total


def _table(group: list[Item]) -> TensorDict:
    def column(field: str) -> torch.Tensor:
        rows = [np.atleast_1d(item[field]) for item in group]
        return torch.from_numpy(np.stack(rows) if len(rows) > 1 else rows[0][None])

    return TensorDict({field: column(field) for field in group[0]}, batch_size=len(group))


class Running(with_ray.Running):
    def queue(self) -> queues.Ways:
        transfer_queue.init(OmegaConf.create(SETTINGS))
        return self.ways_between(End, ("put", "async_put"))


started = partial(with_ray.started, running=Running)
