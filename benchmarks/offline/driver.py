"""The child process of one trial: `python -m benchmarks.offline.driver SYSTEM STEPS:SEED RESULT_FILE`."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.offline.workload import LEARNERS, WARM_UP
from benchmarks.outcomes import Outcome, saving_failure
from shoal.recipes.offline import Options, train
from shoal.recipes.offline._data import load

RLLIB_NAMES = {"observations": "obs", "next_observations": "new_obs", "terminals": "terminateds"}
RLLIB_NEEDS = ["ray", "lz4", "ormsgpack", "pandas", "scipy", "tensorboardX", "tree"]


def write_data(path: Path) -> None:
    """The built-in data with its rewards and actions scaled. Shuffled, because RLlib reads rows in order."""
    transitions = load(Options()).transitions
    order = np.random.default_rng(0).permutation(len(transitions["rewards"]))
    columns = {RLLIB_NAMES.get(name, name): values[order] for name, values in transitions.items()}
    columns["truncateds"] = np.zeros(len(order), bool)
    cells = {name: list(values) if values.ndim > 1 else values for name, values in columns.items()}
    pyarrow.parquet.write_table(pyarrow.table(cells), path)


def in_shoal(options: Options) -> Outcome:
    result = train(options)
    # The driver's clock as it logs each call's losses, so dispatch and logging count.
    first, *_, last = EventAccumulator(str(options.out / "tensorboard")).Reload().Scalars("q_loss")
    rate = (last.step - first.step) / (last.wall_time - first.wall_time)
    return Outcome("ok", values=[rate, result.mean_return])


def in_rllib(options: Options) -> Outcome:
    if missing := [module for module in RLLIB_NEEDS if find_spec(module) is None]:
        return Outcome("missing", f"no {', '.join(missing)}; see benchmarks/offline/requirements.txt")
    from benchmarks.offline import rllib_iql

    return rllib_iql.measure(options)


def main(system: str, workload: str, result_file: str) -> None:
    steps, seed = map(int, workload.split(":"))
    folder = Path(result_file).parent
    write_data(folder / "data.parquet")
    options = Options(
        data=folder / "data.parquet",
        env="Pendulum-v1",
        unit_actions=True,
        baseline=False,
        reward_scale=1,
        out=folder / "out",
        learners=LEARNERS,
        seed=seed,
        steps=steps,
        log_every=WARM_UP,
        eval_every=steps,
        checkpoint_every=steps,
    )
    with saving_failure(result_file):
        outcome = in_shoal(options) if system == "shoal" else in_rllib(options)
        outcome.save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
