"""Refits as NeMo-RL's GRPO does, and writes what came of each case."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import ray
from nemo_rl.distributed.named_sharding import NamedSharding
from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.distributed.virtual_cluster import RayVirtualCluster
from nemo_rl.distributed.worker_groups import RayWorkerBuilder, RayWorkerGroup
from nemo_rl.weight_sync import create_weight_synchronizer

TRANSPORT = "shoal.integrations.nemo_rl:Transport"


def group_of(kind, size, host):
    name = f"{kind}-{host}"
    ACTOR_ENVIRONMENT_REGISTRY[f"workers.{kind}"] = sys.executable
    cluster = RayVirtualCluster([size], use_gpus=False, name=name, node_resource_constraints=[{host: 1}])
    axes = NamedSharding(list(range(size)), ["data_parallel"])
    builder = RayWorkerBuilder(f"workers.{kind}")
    return RayWorkerGroup(cluster, builder, name_prefix=name, sharding_annotations=axes, env_vars={})


def synchronizer_to(group, **options):
    cfg = {
        "backend": "vllm",
        "vllm_cfg": {"async_engine": False},
        "refit_transport": TRANSPORT,
        "refit_cfg": {TRANSPORT: options},
    }
    synchronizer = create_weight_synchronizer(
        SimpleNamespace(worker_group=policy, prepare_refit_info=dict),
        SimpleNamespace(worker_group=group, cfg=cfg, dp_size=group.dp_size, prepare_refit_info=len),
        generation_backend="vllm",
        colocated=False,
    )
    synchronizer.init_communicator()
    return synchronizer


def refit(synchronizer, fault=None):
    """Trains a step first. Returns whether each generation worker then holds it."""
    global step
    step += 1
    ray.get(policy.run_all_workers_single_data("train"))
    ray.get(generation.run_all_workers_multiple_data("expect", fault=[None, fault]))
    synchronizer.sync_weights()
    return ray.get(generation.run_all_workers_single_data("holds", step=step))


def error_of(function, *arguments):
    try:
        function(*arguments)
    except ray.exceptions.RayError as error:
        return str(error)


ray.init()
policy, generation = group_of("Policy", 2, "near"), group_of("Generation", 2, "near")
step, seen = 0, {}

kept = synchronizer_to(generation)
seen["kept"] = [refit(kept) for _ in range(2)]
seen["failing"] = error_of(refit, kept, "failing")
seen["is_stale"] = kept.is_stale
kept.shutdown()
seen["recovered"] = refit(kept)
kept.shutdown()

released = synchronizer_to(generation, release_after_refit=True)
seen["released"] = [refit(released) for _ in range(2)]

seen["far"] = error_of(synchronizer_to, group_of("Generation", 1, "far"))

seen["dying"] = error_of(refit, synchronizer_to(generation), "dying")
seen["trains_on"] = ray.get(policy.run_all_workers_single_data("train"))
Path(sys.argv[1]).write_text(json.dumps(seen))
