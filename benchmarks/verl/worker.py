"""The worker that both groups run."""

import os

from verl import DataProto
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register


def choose_pickling(way: str) -> None:
    os.environ["VERL_DATAPROTO_SERIALIZATION_METHOD"] = way


def totals_of(data: DataProto) -> DataProto:
    """Reads every byte."""
    return DataProto.from_dict({"totals": sum(column.sum(1) for column in data.batch.values())})


class Probe(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._register_dispatch_collect_info("dp", self.rank, True)

    @register(Dispatch.ONE_TO_ALL)
    def choose_pickling(self, way: str) -> None:
        choose_pickling(way)

    @register(Dispatch.ONE_TO_ALL)
    def echo(self, value: int) -> int:
        return value

    @register(Dispatch.DP_COMPUTE_PROTO)
    def by_rank(self, data: DataProto) -> DataProto:
        return totals_of(data)

    @register(make_nd_compute_dataproto_dispatch_fn("dp"))
    def by_layout(self, data: DataProto) -> DataProto:
        return totals_of(data)
