"""Every setting of an offline run. The command line is generated from this dataclass."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal.recipes import BadInput
from shoal.recipes._options import Settings, flag, option

BUILT_IN_ENV = "Pendulum-v1"


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """The algorithm's defaults are its paper's, except that runs are shorter."""

    algo: Literal["iql", "bc"] = option("iql", "Implicit Q-Learning or behaviour cloning")
    baseline: bool = option(
        True, "beside IQL, clone the data too, and save the clone unless IQL plays better", free=True
    )
    data: Path | None = option(
        None,
        "npz, HDF5, parquet, CSV or JSON file, folder of parquet files, or Minari data set "
        f"(default: {BUILT_IN_ENV} play of mixed quality, recorded on the spot)",
        metavar="FILE",
        free=True,
    )
    env: str | None = option(
        None, "Gymnasium id, or module:id, of the data's environment (default: Minari's own)", metavar="ID"
    )
    time_limit: int | None = option(None, "most steps in an episode (default: the environment's)", least=1)
    # These three are free, as the data's digest shows whether a change matters.
    columns: str | Sequence[str] | None = option(
        None,
        "the data's names for a column, such as observations=x,y,speed_* (default: found by name)",
        metavar="ROLE=NAMES",
        free=True,
    )
    in_order: bool = option(False, "the data's rows follow each other, however they look", free=True)
    unit_actions: bool | None = option(
        None, "the data's actions are scaled to [-1, 1], as RLlib records them (default: off)", free=True
    )
    clip_actions: bool = option(False, "clip the data's actions to their bounds, instead of refusing them")
    reward_scale: float | None = option(
        None, "multiplies rewards (default: 1000 / (best - worst return in the data))", above=0
    )
    reward_shift: float = option(0.0, "is then added to them")

    steps: int = option(5000, "updates", with_data=20_000, least=1, free=True)
    batch: int = option(256, "transitions in an update, over all learners", least=1)
    lr: float = option(3e-4, "Adam's learning rate; the policy's decays to 0", metavar="RATE", above=0)
    expectile: float = option(0.7, "the paper's tau: how far V leans to the best actions", above=0, most=1)
    beta: float = option(3.0, "inverse temperature of the policy's weights; 0 clones the data", least=0)
    discount: float = option(0.99, "the paper's gamma", least=0, most=1)
    target_rate: float = option(0.005, "how far the target Qs move in an update", above=0, most=1)
    width: int = option(256, "units in a hidden layer", least=1)
    depth: int = option(2, "hidden layers in each network", least=1)
    seed: int = option(0, "decides the first weights, the batches and the episodes", least=0, most=2**32 - 1)

    learners: int = option(1, "data-parallel learner workers", least=1, free=True)
    device: Literal["cpu", "cuda"] = option("cpu", "where they run; cuda takes one GPU each", free=True)
    hosts: int | None = option(
        None, "hosts to spread them over, under Ray or SLURM (default: as few as fit)", least=1, free=True
    )
    evaluators: int = option(1, "workers that play episodes", least=1, free=True)

    log_every: int = option(250, "updates in a line of metrics", least=1, free=True)
    eval_every: int = option(
        1000, "updates between evaluations; 0 for only the last", with_data=5000, least=0, free=True
    )
    checkpoint_every: int = option(
        5000, "updates between checkpoints; 0 for one only at SIGTERM", least=0, free=True
    )
    episodes: int = option(10, "episodes in an evaluation during training", least=1, free=True)
    final_episodes: int = option(100, "episodes in the evaluation at the end", least=1, free=True)

    @property
    def _hidden(self) -> list[int]:
        return [self.width] * self.depth

    @property
    def _algorithms(self) -> list[str]:
        """Those that are trained. The first is `algo`."""
        return ["iql", "bc"] if self.algo == "iql" and self.baseline else [self.algo]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None and self.env not in (None, BUILT_IN_ENV):
            raise BadInput(f"--env {self.env} needs --data. The built-in data is of {BUILT_IN_ENV}")
        for name in "unit_actions", "columns":
            if self.data is None and getattr(self, name):
                raise BadInput(f"{flag(name)} describes a file, so it needs --data")
        if self.batch < self.learners:
            raise BadInput(f"--batch {self.batch} is too small to share among {self.learners} learners")
        if self.hosts is not None and self.hosts > self.learners:
            raise BadInput(f"--hosts {self.hosts} needs at least as many --learners, not {self.learners}")
