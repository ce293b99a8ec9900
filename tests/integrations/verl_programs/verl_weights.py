"""verl's manager updates verl's CheckpointEngineWorkers, from trainers on Ray and then on Shoal."""

import ray
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl_rollouts import Replica, Server, Trainer

import shoal

ray.init()
config = CheckpointEngineConfig(backend="shoal", update_weights_bucket_megabytes=1)
rollout_config = RolloutConfig(name="vllm", tensor_model_parallel_size=1, checkpoint_engine=config)


def group_of(kind, size, cls, *args, **options):
    role = RayClassWithInitArgs(ray.remote(cls), *args)
    return kind(RayResourcePool([size], use_gpu=False, max_colocate_count=1), role, **options)


def replica_of(worker):
    replica = Replica(0, rollout_config, None)
    replica.workers = [worker]
    return replica


def update(manager, step):
    manager.update_weights(step)
    return rollouts.get_replica_rank()


def failure(manager, step):
    try:
        manager.update_weights(step)
    except Exception as error:
        return str(error)
    raise AssertionError("the update passed")


trainers = group_of(RayWorkerGroup, 1, Trainer, config)
rollouts = group_of(RayWorkerGroup, 2, CheckpointEngineWorker, rollout_config, None, Server())
first, second = map(replica_of, rollouts.workers)
manager = CheckpointEngineManager(config, trainers, [first])  # only the entry point has named the backend
assert update(manager, 1) == [1, None]
manager.add_replicas([second])
assert update(manager, 2) == [2, 2]
assert failure(manager, -3)
assert rollouts.get_replica_rank() == [2, 2]
assert update(manager, 4) == [4, 4]

from shoal.integrations.verl import ShoalWorkerGroup  # noqa: E402

with shoal.start("local") as cluster:
    trainers = group_of(ShoalWorkerGroup, 2, Trainer, config, cluster=cluster)
    manager = CheckpointEngineManager(config, trainers, [first, second])
    assert update(manager, 5) == [5, 5]
    assert ray.get([*trainers.execute_all("execute_func_rank_zero", abs, ray.put(-1)), ray.put(2)]) == [
        1,
        1,
        2,
    ]
