"""A pytest plug-in that gives verl's own tests Shoal's groups, and notes which tests made one."""

import functools
import os
from pathlib import Path

import ray
import torch

from shoal.integrations.verl import _group

_start = _group.ShoalWorkerGroup._start


def _start_and_note(group, *args, **kwargs):
    group._spawn_options["preload"] = ["torch", "tensordict", "ray"] if group.use_gpu else ["verl"]
    _start(group, *args, **kwargs)
    with Path(os.environ["ON_SHOAL"]).open("a") as notes:
        print(os.environ["PYTEST_CURRENT_TEST"], file=notes)


_group.ShoalWorkerGroup._start = _start_and_note
_group.replace_ray_groups()
torch.cuda.device_count = lambda: 4  # Ray only counts them
ray.init = functools.partial(
    ray.init, num_cpus=100, num_gpus=4, include_dashboard=False, object_store_memory=80 << 20
)
