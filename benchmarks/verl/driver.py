"""The child process of one trial: `python -m benchmarks.verl.driver SYSTEM WORKLOAD RESULT_FILE`."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import ray
import torch
from verl import DataProto
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.systems import ray_actors
from benchmarks.timing import fastest, median_of, median_seconds
from benchmarks.verl.worker import Probe, choose_pickling, totals_of
from benchmarks.verl.workloads import BATCH_MIB, WORKERS

ROWS = 512
COLUMNS = ["input_ids", "attention_mask", "position_ids", "responses"]


@contextlib.contextmanager
def group_on(system: str) -> Iterator[Any]:
    pool = RayResourcePool([WORKERS], use_gpu=False, max_colocate_count=1)
    role = RayClassWithInitArgs(ray.remote(Probe))
    if system == "ray":
        ray_actors.start(WORKERS)
        role.update_options({"enable_task_events": False})
        try:
            yield RayWorkerGroup(pool, role)
        finally:
            ray.shutdown()
    else:
        import shoal
        from shoal.integrations.verl import ShoalWorkerGroup

        with shoal.start("local") as cluster:
            yield ShoalWorkerGroup(pool, role, cluster=cluster)


def measure(group: Any) -> Outcome:
    assert group.echo(7) == [7] * WORKERS
    small = median_seconds(lambda: group.echo(7))

    width = (BATCH_MIB << 20) // (ROWS * len(COLUMNS) * torch.int64.itemsize)
    tensors = {name: torch.randint(50_000, (ROWS, width)) for name in COLUMNS}
    batch = DataProto.from_dict(tensors, {"uid": np.array([f"row {row}" for row in range(ROWS)], object)})
    expected = totals_of(batch).batch["totals"]

    def one_round(dispatch: str, pickling: str) -> float:
        choose_pickling(pickling)
        group.choose_pickling(pickling)
        start = perf_counter()
        result = getattr(group, dispatch)(batch)
        seconds = perf_counter() - start
        assert torch.equal(result.batch["totals"], expected)
        return seconds

    # verl has two ways to cut a batch and two to pickle it. Each group gets its best.
    variants = {
        f"{dispatch}, {pickling}": functools.partial(one_round, dispatch, pickling)
        for dispatch in ("by_rank", "by_layout")
        for pickling in ("torch", "numpy")
    }
    best = fastest(variants)
    return Outcome("ok", values=[small * 1e6, median_of(variants[best]) * 1e3], variant=best)


def main(system: str, workload: str, result_file: str) -> None:
    with group_on(system) as group, saving_failure(result_file):
        measure(group).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
