import sys

import numpy
import ray
import sides
import torch
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.distributed.named_sharding import NamedSharding
from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.distributed.virtual_cluster import RayVirtualCluster
from nemo_rl.distributed.worker_groups import RayWorkerBuilder, RayWorkerGroup

OTHERS = ["pp", "tp"]
REPLICATED = {"replicate_on_axes": OTHERS, "output_is_replicated": OTHERS}
LENGTHS = {"max_tokens_per_microbatch": 8, "input_key": "tokens", "input_lengths_key": "lengths"}


def run(case):
    group.sharding_annotations = NamedSharding(numpy.arange(4).reshape(case.shape), ["dp", *OTHERS])
    method, _, option = case.mode.partition(", ")
    if method == "run_single_worker_single_data":
        return ray.get(group.run_single_worker_single_data("whole", 2, x=case.given))
    if method.startswith("run_all"):
        return ray.get(getattr(group, method)("whole", x=case.given, **({option: OTHERS} if option else {})))

    batch = BatchedDataDict(rows=case.given)

    def cut(**options):
        return batch.shard_by_batch_size(case.shape[0], **options)

    match case.mode:
        case "Sharded, replicate_on_axes":
            return [result["rows"] for result in call(cut(), replicate_on_axes=OTHERS)]
        case "Sharded, output_is_replicated, then from_batches":
            results = call(cut(), **REPLICATED)
        case "Sharded, the other axes free":
            results = call(cut())
        case "Sharded, make_dummy_calls_to_free_axes":
            results = call(cut(), make_dummy_calls_to_free_axes=True)
        case "Sharded on two axes, in the mesh's order":
            results = call([half.shard_by_batch_size(case.shape[2]) for half in cut()], ["dp", "tp"])
        case "allow_uneven_shards":
            results = call(cut(allow_uneven_shards=True), **REPLICATED)
        case "batch_size":
            results = call(cut(batch_size=case.more["size"]), **REPLICATED)
        case _:
            batch.update(lengths=torch.tensor(case.more["lengths"]), tokens=torch.zeros(len(case.given), 8))
            plan = {
                "dynamic_batching_args": {"sequence_length_round": 1},
                "sequence_packing_args": {
                    "algorithm": "first_fit_decreasing",
                    "sequence_length_pad_multiple": 1,
                },
            }
            shards, order = cut(**{method: LENGTHS | plan[method]})
            joined = BatchedDataDict.from_batches(call(shards, **REPLICATED))
            joined.reorder_data(order)
            return joined["rows"]
    return BatchedDataDict.from_batches(results)["rows"]


def call(shards, axes=("dp",), **options):
    def plain(shard):
        return list(map(plain, shard)) if isinstance(shard, list) else {"rows": shard["rows"]}

    future = group.run_all_workers_sharded_data(
        "piece", data=plain(shards), in_sharded_axes=[*axes], **options
    )
    return group.get_all_worker_results(future)


own = BatchedDataDict(rows=torch.tensor([1, 2, 3]), text=list("abc"))
parts = sides.through_shoal("NeMo-RL", own, lambda part: [part["rows"].tolist(), part["text"]])
ray.init()
ACTOR_ENVIRONMENT_REGISTRY["nemo_rl_worker.Worker"] = sys.executable
group = RayWorkerGroup(RayVirtualCluster([4], use_gpus=False), RayWorkerBuilder("nemo_rl_worker.Worker"))
sides.report("NeMo-RL", group.workers, run, AssertionError, parts=parts)
