import ray
import torch
from cases import Witness, coordinates
from roll.distributed.executor import worker
from roll.distributed.scheduler.decorator import Dispatch, register
from roll.distributed.scheduler.protocol import DataProto

# ROLL's own finds its address by way of a public one.
worker.get_node_ip = ray.util.get_node_ip_address


def proto_of(rows):
    return DataProto.from_dict({"rows": torch.tensor(rows)})


def rows_of(value):
    if isinstance(value, DataProto):
        return value.batch["rows"].tolist() if len(value) else None
    return [rows_of(item) for item in value] if isinstance(value, list) else value


class Worker(worker.Worker, Witness):
    def begin(self, rank, shape):
        super().begin(rank, shape)
        info = self.rank_info
        info.dp_size, info.pp_size, info.tp_size = shape
        info.dp_rank, info.pp_rank, info.tp_rank = coordinates(shape)[rank]


def method_for(mode):
    @register(mode, clear_cache=False)
    def method(self, data):
        answer = self.answer(rows_of(data))
        return proto_of(answer) if isinstance(data, DataProto) else answer

    return method


for mode in Dispatch:
    setattr(Worker, mode.name, method_for(mode))
