"""Both kinds of group on the same pools, on two hosts with two GPUs each. The second has the resource H20.

As in verl's trainers, the driver is a Ray actor. Its worker imports no verl, so that it starts quickly.
"""

import os
import re
import signal
import socket
import time

import ray
from verl_errors import raised


class Probe:
    def __init__(self, store):
        self.store = store

    def place(self):
        context = ray.get_runtime_context()
        names = "CUDA_VISIBLE_DEVICES", "RANK", "WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE", "OF_JOB", "OF_HOOK"
        return {
            "host": socket.gethostname(),
            "node": context.get_node_id(),
            "job": context.get_job_id(),
            "gpus": context.get_accelerator_ids()["GPU"],
            "by name": ray.get(ray.get_actor("store").count.remote([])),
            "by handle": ray.get(self.store.count.remote([1])),
            **{name: os.environ.get(name) for name in names},
        }

    def threads(self):
        return os.environ["OMP_NUM_THREADS"]

    def crash(self):
        signal.raise_signal(signal.SIGSEGV)


class Store:
    def count(self, handles):
        return len(handles)

    def call(self, handles):
        handles[0].place.remote()


def drive():
    from verl.single_controller.ray import base

    import shoal
    from shoal.integrations.verl import ShoalWorkerGroup

    store = ray.remote(Store).options(name="store").remote()
    os.environ["VERL_TRAINING_WORKER_OMP_NUM_THREADS"] = "3"

    def on(pool, kind=ShoalWorkerGroup, **options):
        return kind(
            pool, base.RayClassWithInitArgs(ray.remote(Probe), store), name_prefix=kind.__name__, **options
        )

    def compared(pool):
        ours, theirs = on(pool), on(pool, base.RayWorkerGroup)
        places = ours.execute_all_sync("place")
        assert places == theirs.execute_all_sync("place"), (places, theirs.execute_all_sync("place"))
        assert ours.execute_all_sync("threads") == theirs.execute_all_sync("threads")
        assert {(one["OF_JOB"], one["OF_HOOK"]) for one in places} == {("set", "run")}
        return ours, [(one["host"], one["CUDA_VISIBLE_DEVICES"]) for one in places]

    far = base.RayResourcePool([2], max_colocate_count=3, accelerator_type="H20")
    near = base.RayResourcePool([2], max_colocate_count=3)
    first, of_far = compared(far)
    assert sorted(of_far) == [("n1", "5"), ("n1", "7")], of_far
    merged = base.merge_resource_pool(near, far)
    whole, of_merged = compared(merged)
    assert of_merged[:2] == of_far  # verl sorts a whole pool's hosts by address, and not a split one's
    assert len(set(of_merged)) == 4, of_merged
    one, three = base.split_resource_pool(merged, [1, 3])
    assert compared(three)[1] == [of_merged[3], *of_far]
    last, of_last = compared(base.split_resource_pool(three, 1)[0])
    assert of_last == [of_merged[3]]

    # As verl starts a rollout, and then gathers its replicas' workers for a weight update.
    ask = whole.workers[1].__ray_call__.remote(lambda self, key: self.place()[key], "gpus")
    assert ray.get(ask) == [of_far[1][1]]
    assert ray.get(store.count.remote(whole.workers)) == 4
    assert "probe-2[0] runs on Shoal" in raised(shoal.Error, ray.get, store.call.remote(whole.workers))
    mixed = ShoalWorkerGroup(worker_handles=[*last.workers, *first.workers])
    assert [place["host"] for place in mixed.execute_all_sync("place")] == ["login", "n1", "n1"]
    assert "no one mesh" in raised(shoal.Error, getattr, mixed, "mesh")

    assert on(one, master_port_range=[23450, 23460]).master_port == "23450"
    assert "placed by Ray already" in raised(shoal.Error, on, one, cluster=object())

    death = raised(shoal.WorkerDied, ray.get, whole.workers[1].crash.remote())
    assert re.search(r"probe-2\[1\] on n1 .* SIGSEGV during crash\(\).*\s+last at .* in crash", death), death

    ray.util.remove_placement_group(far.pgs[0])
    while first._is_worker_alive(first.workers[0]):
        time.sleep(0.05)
    assert last.execute_all_sync("place")


def hook():
    os.environ["OF_HOOK"] = "run"


ray.init(runtime_env={"env_vars": {"OF_JOB": "set"}, "worker_process_setup_hook": hook})
ray.get(ray.remote(type("Driver", (), {"run": lambda self: drive()})).remote().run.remote())
