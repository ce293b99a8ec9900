"""The child process of one trial: `python -m benchmarks.starts.driver WAY WORKLOAD RESULT_FILE`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter
from typing import Any

import psutil

import shoal
from benchmarks.outcomes import Outcome, failure
from benchmarks.starts.actors import Idle, WithTorch
from benchmarks.starts.ways import PACKAGES, WAYS, WORKERS

Round = Callable[[], float]


@contextlib.contextmanager
def shoal_rounds(way: str) -> Iterator[Round]:
    actor = WithTorch if way in ("torch", "preload") else Idle
    options: dict[str, Any] = {}
    if way == "environment":
        options["python"] = shoal.Environment(PACKAGES)
    elif way == "preload":
        options["preload"] = ["torch"]

    def one_round() -> float:
        # A new cluster each time, so that nothing is preloaded before the clock starts.
        with shoal.start() as cluster:
            began = perf_counter()
            answers = cluster.spawn(actor, WORKERS, **options)().all(Idle.whereabouts)().result()
            seconds = perf_counter() - began
        _check(answers, is_apart=way == "environment")
        return seconds

    yield one_round


@contextlib.contextmanager
def ray_rounds() -> Iterator[Round]:
    """With `runtime_env={"uv": ...}`, whose workers start with no `uv run` on the way."""
    import ray

    from benchmarks.systems.ray_actors import start

    start(WORKERS)
    try:
        environment = {"uv": {"packages": list(PACKAGES), "uv_pip_install_options": ["--compile-bytecode"]}}
        actor: Any = ray.remote(Idle).options(num_cpus=0, enable_task_events=False, runtime_env=environment)
        controller = actor.remote()  # so that Ray never takes the environment for unused
        ray.get(controller.whereabouts.remote())

        def one_round() -> float:
            began = perf_counter()
            actors = [actor.remote() for _ in range(WORKERS)]
            answers = ray.get([each.whereabouts.remote() for each in actors])
            seconds = perf_counter() - began
            _check(answers, is_apart=True)
            processes = [psutil.Process(pid) for pid, _ in answers]
            for each in actors:
                ray.kill(each)
            psutil.wait_procs(processes, timeout=5)
            return seconds

        yield one_round
    finally:
        ray.shutdown()


def _check(answers: list[tuple[int, str]], is_apart: bool) -> None:
    if len(dict(answers)) != WORKERS or any((prefix != sys.prefix) != is_apart for _, prefix in answers):
        raise RuntimeError(f"the workers are not those that were asked for: {answers}")


def main(way: str, _workload: str, result_file: str) -> None:
    try:
        with ray_rounds() if way == "ray" else shoal_rounds(way) as one_round:
            one_round()  # builds the environment, and fills the page cache
            outcome = Outcome("ok", values=[median(one_round() for _ in range(WAYS[way].rounds))])
    except ModuleNotFoundError as error:
        outcome = Outcome("missing", str(error))
    except Exception as error:
        outcome = failure(error)
    outcome.save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
