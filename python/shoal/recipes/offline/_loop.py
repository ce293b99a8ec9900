"""The offline driver: learners train, and now and then evaluators get their policy and play it meanwhile."""

import os
import shlex
from collections.abc import Iterator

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
from shoal.recipes.offline._result import Result

_CURVES = {"return": "during training", "final_return": "at the end", "data_return": "the data's mean"}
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
    say("\n".join(dataset.account))
    say(f"Training {options.algo.upper()} for {dataset.env.spec.id}" + (f" from step {done}" if done else ""))

    with shoal.start() as cluster, Metrics(output.folder, done) as metrics:
        learners, evaluators = _spawn(cluster, dataset, options)
        if state is not None:
            learners.all(Learner.restore)(done, state)
        channel = weights.connect(learners, Learner.weights, evaluators, Evaluator.weights)
        play = evaluators.map(Evaluator.play)
        progress = Progress(metrics, options.steps, float(dataset.returns.mean()))
        try:
            for step in _pauses(done, options):
                with shoal.uninterrupted():
                    progress.training(step, learners.all(Learner.train)(until=step))
                progress.wait_for_learners()
                if _is_due(step, options.eval_every or options.steps, options):
                    progress.wait_for_all()  # or the push could hold the learners past a SIGTERM's grace
                    channel.push().result()
                    progress.evaluating(step, play(episode_seeds(options, options.episodes)))
                if options.checkpoint_every and _is_due(step, options.checkpoint_every, options):
                    progress.wait_for_all()
                    _checkpoint.save(learners, output)
        except shoal.Terminated:
            step = _checkpoint.save(learners, output)
            progress.abandon()
            out = shlex.quote(str(output.folder))
            say(f"Saved step {step}. To go on: shoal offline --resume --out {out}")
            raise

        channel.push().result()  # a run that is resumed at its last step has made none
        with output.publishing("policy") as folder:
            evaluators[0].one(Evaluator.policy)().result()._save(folder)
        returns = play(episode_seeds(options, options.final_episodes))
        progress.evaluating(options.steps, returns, "final_return")
        progress.wait_for_all()
        result = Result(returns.result(), output.folder / "policy")
        plot = metrics.plot("return", _CURVES)

    say(f"Mean return over {len(result.returns)} episodes: {result.mean_return:.1f}")
    say(f"Saved {result.policy} and {plot}")
    return result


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
