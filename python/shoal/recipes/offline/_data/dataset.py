"""The transitions that learners train on, and an account of how they were got from the table."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes.offline._data import episodes
from shoal.recipes.offline._data.checks import checked
from shoal.recipes.offline._data.table import Table
from shoal.recipes.offline._environment import Environment
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._spaces import Array


@dataclass(frozen=True)
class Dataset:
    transitions: dict[str, Array]  # the fields of a `Batch`
    env: Environment
    returns: Array  # of each episode, before rewards are scaled
    account: list[str]  # lines for the user

    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.transitions.values():
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


def prepare(table: Table, env: Environment, options: Options) -> Dataset:
    columns = checked(table, env, options)
    found = episodes.find(columns, env.time_limit)
    observations, rewards = columns["observations"], columns["rewards"]
    returns = np.bincount(found.numbers, rewards)
    spread = float(returns.max() - returns.min())
    scale = options.reward_scale or (1.0 if np.allclose(returns, returns[0]) else 1000 / spread)

    account = [
        f"{table.source}: {len(rewards):,} rows in {len(returns):,} episodes, "
        f"of which {int(found.terminals.sum()):,} end in a terminal state",
        f"  returns: mean {returns.mean():.1f}, worst {returns.min():.1f}, best {returns.max():.1f}; "
        f"rewards are multiplied by {scale:.3g}",
    ]
    if found.at_limit:
        account.append(
            f"  it has no column of time-outs, so the {found.at_limit:,} episodes that reach "
            f"the limit of {env.time_limit} steps are taken to have timed out"
        )

    next_observations = columns.get("next_observations")
    usable = np.ones(len(rewards), bool)
    if next_observations is None:
        # What follows a terminal state is never used, so any row will do there.
        next_observations = observations[found.successors]
        usable = (found.successors >= 0) | found.terminals
    if not usable.any():
        raise BadInput(f"{table.source}: no row has a next observation. Add a column next_observations")
    if left_out := int((~usable).sum()):
        account.append(f"  {left_out:,} rows are left out: each ends in a time-out with no next observation")

    transitions = {
        "observations": observations,
        "actions": columns["actions"],
        "rewards": rewards * np.float32(scale) + np.float32(options.reward_shift),
        "next_observations": next_observations,
        "terminals": found.terminals,
    }
    if left_out:
        transitions = {role: values[usable] for role, values in transitions.items()}
    return Dataset(transitions, env, returns, account)
