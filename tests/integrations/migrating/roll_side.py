import numpy
import ray
import sides
import torch
from cases import ROLL
from roll.configs.worker_config import WorkerConfig
from roll.distributed.executor.cluster import Cluster
from roll.distributed.scheduler.decorator import Dispatch
from roll.distributed.scheduler.protocol import DataProto
from roll.distributed.scheduler.resource_manager import ResourceManager
from roll_worker import Worker, proto_of, rows_of

assert {mode.name for mode in Dispatch} <= {case.mode for case in ROLL}


def run(case):
    if case.mode == "execute_rank_zero":
        return ray.get(cluster.execute_rank_zero("answer", case.given))
    is_proto = case.mode.startswith("DP_MP") and not case.more.get("as_list")
    return rows_of(getattr(cluster, case.mode)(proto_of(case.given) if is_proto else case.given))


own = DataProto.from_dict({"rows": torch.tensor([1, 2, 3])}, {"text": numpy.array(list("abc"), object)})
own.meta_info = {"stop": [7, 8, 9]}
parts = sides.through_shoal(
    "ROLL",
    own,
    lambda part: [rows_of(part), list(part.non_tensor_batch["text"]), part.meta_info["stop"]],
    DataProto=DataProto,
)
ray.init()
cluster = Cluster("cases", Worker, ResourceManager(0, 1), WorkerConfig(name="cases", world_size=4))
sides.report("ROLL", cluster.workers, run, AssertionError, parts=parts)
