"""Workers written as for verl alone."""

import asyncio
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from verl import DataProto
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import (
    Dispatch,
    Execute,
    collect_all_to_all,
    make_nd_compute_dataproto_dispatch_fn,
    register,
)

by_layout = make_nd_compute_dataproto_dispatch_fn


def deal_in_turn(group, values):
    return ([values[rank % len(values)] for rank in range(group.world_size)],), {}


class Model(Worker):
    def __init__(self, scale, *, label="model"):
        super().__init__()
        self.scale, self.label = scale, label
        last = self.world_size - 1
        self._register_dispatch_collect_info("pairs", self.rank // 2, self.rank % 2 or self.rank == last)
        self._register_dispatch_collect_info("reversed", last - self.rank, True)
        self._register_dispatch_collect_info("sources", self.rank // 2, True, is_mp_src=self.rank != 0)

    def _marked(self, data):
        batch = data.batch if isinstance(data, DataProto) else data
        batch["x"].mul_(self.scale)  # which a rank with the same piece must not see
        batch["rank"] = torch.full([len(batch)], self.rank)
        return data

    def unregistered(self, value):
        return self.rank, value

    @register(Dispatch.ONE_TO_ALL)
    def one_to_all(self, value=None, method=None):
        return self.label, self.rank, self.world_size, value, method

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def one_to_all_later(self, value):
        return self.rank, value

    @register(Dispatch.ALL_TO_ALL)
    def all_to_all(self, first, second=None):
        return self.rank, first, second

    @register(Dispatch.ALL_TO_ALL, Execute.RANK_ZERO)
    def rank_zero(self, value):
        return self.rank, value

    @register(Dispatch.ALL_TO_ALL, Execute.RANK_ZERO, blocking=False)
    def rank_zero_later(self, value):
        return self.rank, value

    @register(Dispatch.DP_COMPUTE)
    def dp_compute(self, first, second):
        return first * self.scale + second

    @register(Dispatch.DP_COMPUTE_PROTO)
    def proto(self, data):
        return self._marked(data)

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def proto_later(self, data):
        return self._marked(data)

    @register(Dispatch.DP_COMPUTE_PROTO, materialize_futures=False)
    def proto_unfetched(self, future):
        return self._marked(future.get())

    @register(Dispatch.DP_COMPUTE_METRIC)
    def metric(self, data):
        return len(data), data.meta_info

    @register(by_layout("pairs"))
    def pairs(self, data):
        return self._marked(data)

    @register(by_layout("reversed"), blocking=False)
    def reversed_later(self, data, extra=None):
        if extra is not None:
            data["extra"] = extra["x"]
        return self._marked(data)

    @register(by_layout("sources", dispatch_mp_src_only=True))
    def to_sources(self, data):
        return DataProto.from_dict({"rows": torch.tensor([-1 if data is None else len(data)])})

    @register(by_layout("pairs", dispatch_mp_src_only=True))
    def two_sources(self, data):
        return data

    @register({"dispatch_fn": deal_in_turn, "collect_fn": collect_all_to_all})
    def custom(self, value):
        return self.rank, value

    @register(Dispatch.DIRECT_ROLLOUT_METHOD)
    def direct(self):
        return self.rank

    @register(Dispatch.ONE_TO_ALL)
    def all_reduce(self):
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor([self.rank + 1]))
        dist.destroy_process_group()
        return total

    @register(Dispatch.ONE_TO_ALL)
    def variables(self, *names):
        return [os.environ.get(name) for name in names]

    @register(Dispatch.ONE_TO_ALL)
    def pid(self):
        return os.getpid()

    @register(Dispatch.ONE_TO_ALL)
    def neighbour(self, name):
        return self.get_fused_worker_by_name(name).label

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def wait_for(self, path):
        while not Path(path).exists():
            time.sleep(0.01)

    @register(Dispatch.ONE_TO_ALL)
    def fail(self):
        if self.rank == 1:
            raise KeyError("no such row")

    @register(Dispatch.ONE_TO_ALL)
    def die(self):
        if self.rank == 1:
            signal.raise_signal(signal.SIGALRM)


class Gate(Worker):
    def __init__(self):
        super().__init__()
        self.event = asyncio.Event()

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    async def wait(self):
        await self.event.wait()
        return self.rank

    @register(Dispatch.ONE_TO_ALL)
    async def open(self):
        self.event.set()
