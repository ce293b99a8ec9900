"""d3rlpy's IQL with the recipe's transitions, networks and hyperparameters, and its logging off."""

from collections.abc import Callable, Iterator

import d3rlpy
import numpy as np
import torch
from d3rlpy.dataset import Episode, create_infinite_replay_buffer
from d3rlpy.optimizers import AdamFactory, CosineAnnealingLRFactory

from benchmarks.offline.clock import Clock
from benchmarks.offline.workload import PERIOD
from shoal.recipes.offline import Options
from shoal.recipes.offline._data import load


def episodes(transitions: dict[str, np.ndarray]) -> Iterator[Episode]:
    """d3rlpy does not train on the last step before a time-out, so such an episode gets one more."""
    seen, following, terminals = (
        transitions[name] for name in ("observations", "next_observations", "terminals")
    )
    starts = 1 + np.flatnonzero((following[:-1] != seen[1:]).any(1))
    for rows in np.split(np.arange(len(seen)), starts):
        observations, terminated = seen[rows], bool(terminals[rows[-1]])
        if not terminated:
            observations, rows = np.vstack([observations, following[rows[-1]]]), np.append(rows, rows[-1])
        yield Episode(
            observations, transitions["actions"][rows], transitions["rewards"][rows, None], terminated
        )


def train(options: Options) -> tuple[Clock, dict[str, Callable[[np.ndarray], np.ndarray]]]:
    torch.set_flush_denormal(True)
    d3rlpy.seed(options.seed)
    transitions = load(options).transitions
    buffer = create_infinite_replay_buffer(list(episodes(transitions)))
    assert buffer.transition_count == len(transitions["rewards"])
    encoder = d3rlpy.models.VectorEncoderFactory(options._hidden)
    iql = d3rlpy.algos.IQLConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        value_encoder_factory=encoder,
        actor_optim_factory=AdamFactory(lr_scheduler_factory=CosineAnnealingLRFactory(options.steps)),
        actor_learning_rate=options.lr,
        critic_learning_rate=options.lr,
        batch_size=options.batch,
        gamma=options.discount,
        tau=options.target_rate,
        expectile=options.expectile,
        weight_temp=options.beta,
    ).create()
    clock = Clock(with_workers=False)
    iql.fit(
        buffer,
        options.steps,
        n_steps_per_epoch=PERIOD,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        save_interval=options.steps,
        epoch_callback=lambda _iql, _epoch, step: clock.read(step),
    )
    return clock, {"": iql.predict}
