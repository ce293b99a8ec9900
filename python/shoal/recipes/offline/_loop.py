"""The offline driver: learners train, and now and then evaluators get their policy and play it meanwhile."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

import shoal
from shoal import weights
from shoal.recipes._console import say
from shoal.recipes._metrics import Metrics
from shoal.recipes._needs import require_device
from shoal.recipes._output import Output
from shoal.recipes.offline import _checkpoint
from shoal.recipes.offline._data.dataset import Dataset
from shoal.recipes.offline._evaluator import Evaluator
from shoal.recipes.offline._learner import Learner
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._progress import Progress
from shoal.recipes.offline._result import Result, printed

_CALL_SECONDS = 5
_CURVES = {
    "return": "during training",
    "bc_return": "the baseline, cloning",
    "final_return": "at the end",
    "data_return": "the data's mean",
}
LEARNER_VARIABLES = {
    # Idle threads soon sleep, instead of spinning against the evaluators.
    "GOMP_SPINCOUNT": "10000",
    # glibc keeps an update's temporaries for the next, which otherwise starts with hundreds of page faults.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


def run(dataset: Dataset, options: Options, output: Output) -> Result:
    require_device(options.device)
    resumed = output.begin(dataset.digest())
    done, state = (resumed.step, _checkpoint.read(resumed)) if resumed else (0, None)
    if state is not None and not _checkpoint.has_clone(state):
        options = replace(options, baseline=False)
    say("\n".join(dataset.account))
    trained = " and ".join(map(str.upper, options._algorithms))
    say(f"Training {trained} for {dataset.env.spec.id}" + (f" from step {done}" if done else ""))

    with (
        shoal.start(name=output.run_name, keep_output=True) as cluster,
        Metrics(output.folder, done) as metrics,
    ):
        learners, evaluators = _spawn(cluster, dataset, options)
        if state is not None:
            learners.all(Learner.restore)(done, state).result()
        channel = weights.connect(learners, Learner.weights, evaluators, Evaluator.weights)
        play = evaluators.map(Evaluator.play)
        data_return = float(dataset.returns.mean()) if len(dataset.returns) else math.nan
        progress, pace = Progress(metrics, options.steps, data_return), _Pace(done)
        try:
            for step in _pauses(done, options):
                pace.train_until_near(step, learners)
                with shoal.uninterrupted():
                    progress.training(step, learners.all(Learner.train)(until=step))
                progress.wait_for_learners()
                if _is_due(step, options.eval_every or options.steps, options):
                    progress.wait_for_all()  # or the push could hold the learners past a SIGTERM's grace
                    channel.push().result()
                    seeds = episode_seeds(options, options.episodes)
                    for algorithm, metric in zip(options._algorithms, ("return", "bc_return"), strict=False):
                        progress.evaluating(step, play(seeds, algorithm=algorithm), metric)
                if options.checkpoint_every and _is_due(step, options.checkpoint_every, options):
                    progress.wait_for_all()
                    _checkpoint.save(learners, output)

            channel.push().result()  # a run that is resumed at its last step has made none
            progress.wait_for_all()
            algorithm = _choose(evaluators, options)
            with output.publishing("policy") as folder:
                evaluators[0].one(Evaluator.policy)(algorithm).result()._save(folder)
        except shoal.Terminated:
            step = _checkpoint.save(learners, output)
            progress.abandon()
            say(f"Saved step {step}. To go on: {_resume_command(options, output)}")
            raise

        returns = play(episode_seeds(options, options.final_episodes), algorithm=algorithm)
        progress.evaluating(options.steps, returns, "final_return")
        progress.wait_for_all()
        result = Result(returns.result(), output.folder / "policy", algorithm)
        plot = metrics.plot("return", _CURVES)

    say(f"Mean return over {len(result.returns)} episodes: {printed(result.mean_return)}")
    say(f"Saved {result.policy} and {plot}")
    return result


class _Pace:
    """Keeps each call to the learners short, since a checkpoint at SIGTERM has to wait for it."""

    def __init__(self, step: int) -> None:
        self._step, self._stride = step, 1

    def train_until_near(self, pause: int, learners: shoal.Mesh[Learner]) -> None:
        """Leaves what one more call can do, which the caller then makes."""
        while self._step + self._stride < pause:
            self._step += self._stride
            figures = learners.all(Learner.train)(self._step, ends_period=False).result()[0]
            self._stride = max(1, int(figures["updates_per_second"] * _CALL_SECONDS))
        self._step = pause


def _choose(evaluators: shoal.Mesh[Evaluator], options: Options) -> str:
    """The algorithm whose policy to save, by a trial in episodes that are not the final evaluation's."""
    if len(options._algorithms) == 1:
        return options.algo
    seeds = episode_seeds(options, 2 * options.final_episodes)[options.final_episodes :]
    iql, bc = (evaluators.map(Evaluator.play)(seeds, algorithm=name).result() for name in ("iql", "bc"))
    means = f"IQL returns {printed(fmean(iql))} and cloning {printed(fmean(bc))}"
    trial = f"In {len(seeds)} trial episodes {means}"
    if is_clearly_better(iql, bc):
        say(f"{trial}, so the policy is IQL's")
        return "iql"
    say(f"{trial}. IQL is not clearly better, so the policy is the clone (--no-baseline keeps IQL's)")
    return "bc"


def is_clearly_better(returns: list[float], others: list[float]) -> bool:
    """By two standard errors, over the same episodes."""
    gains = np.subtract(returns, others)
    return bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


def _resume_command(options: Options, output: Output) -> str:
    module = ["--env", options.env] if options.env and ":" in options.env else []
    return shlex.join(["shoal", "offline", "--resume", "--out", str(output.folder), *module])


def _spawn(
    cluster: shoal.Cluster, dataset: Dataset, options: Options
) -> tuple[shoal.Mesh[Learner], shoal.Mesh[Evaluator]]:
    env = {name: os.environ.get(name, value) for name, value in LEARNER_VARIABLES.items()}
    gpus = int(options.device == "cuda")
    learners = cluster.spawn(Learner, options.learners, gpus=gpus, hosts=options.hosts, env=env)
    evaluators = cluster.spawn(Evaluator, options.evaluators, threads=1)
    return learners(dataset.transitions, dataset.env.spaces, options), evaluators(dataset.env, options)


def _is_due(step: int, period: int, options: Options) -> bool:
    return step % period == 0 or step == options.steps


def _pauses(step: int, options: Options) -> Iterator[int]:
    """The steps after this one at which the driver has something to do."""
    periods = [
        period for period in (options.log_every, options.eval_every, options.checkpoint_every) if period
    ]
    while step < options.steps:
        step = min(options.steps, *(step + period - step % period for period in periods))
        yield step


def episode_seeds(options: Options, episodes: int) -> list[int]:
    """The same for every evaluation of a run, and unlike the small seeds that data is often recorded with."""
    return [int(seed) for seed in np.random.SeedSequence(options.seed).generate_state(episodes)]
