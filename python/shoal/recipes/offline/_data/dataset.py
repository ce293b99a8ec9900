"""The transitions that learners train on, and an account of how they were got from the table."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes.offline._data import account, episodes, order
from shoal.recipes.offline._data.checks import checked
from shoal.recipes.offline._data.names import in_short
from shoal.recipes.offline._data.table import FLAGS, Table
from shoal.recipes.offline._environment import Environment
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._spaces import Array

_SCALED_SPREAD = 1000  # between the best return and the worst, as in the paper


@dataclass(frozen=True)
class Dataset:
    transitions: dict[str, Array]  # the fields of a `Batch`
    env: Environment
    returns: Array  # of each episode, before rewards are scaled; empty if episodes cannot be told
    account: list[str]  # lines for the user

    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.transitions.values():
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


def prepare(table: Table, env: Environment, options: Options) -> Dataset:
    columns = checked(table, env, options)
    observations, rewards = columns["observations"], columns["rewards"]
    played = order.find(table.source, columns, env.time_limit, options.in_order)
    if not columns.keys() & FLAGS and (played is None or played.lasts.sum() == 1):
        raise BadInput(
            f"{table.source} has no column that says how episodes end (terminals, timeouts, dones, episode). "
            f"It has: {in_short(table.layout.names if table.layout else [])}. "
            "Name it with --columns dones=NAME"
        )
    found = episodes.find(columns, played, env.time_limit, options.time_limit is not None)
    scale = options.reward_scale or _reward_scale(found.returns, rewards, env.time_limit)

    next_observations, usable = columns.get("next_observations"), np.ones(len(rewards), bool)
    if next_observations is None:
        # What follows a terminal state is never used, so any row will do there.
        next_observations = observations[found.successors]
        usable = (found.successors >= 0) | found.terminals
    if not usable.any():
        raise BadInput(f"{table.source}: no row has a next observation. Add a column next_observations")

    lines = [
        *account.summary(table.source, found, scale),
        *account.columns_read(table.layout, played),
        *account.assumptions(columns.keys(), played, found, env.time_limit),
    ]
    transitions = {
        "observations": observations,
        "actions": columns["actions"],
        "rewards": rewards * np.float32(scale) + np.float32(options.reward_shift),
        "next_observations": next_observations,
        "terminals": found.terminals,
    }
    if left_out := int((~usable).sum()):
        lines.append(f"  {left_out:,} rows are left out: none is terminal, and each lacks its next step")
        transitions = {role: values[usable] for role, values in transitions.items()}
    return Dataset(transitions, env, found.returns, lines)


def _reward_scale(returns: Array, rewards: Array, time_limit: int) -> float:
    if not len(returns):
        returns = time_limit * rewards.astype(float)  # the best and the worst that there could be
    return 1.0 if np.allclose(returns, returns[0]) else _SCALED_SPREAD / float(np.ptp(returns))
