"""Scores a group in the reward pool, from any process's event loop."""

import numpy as np

import shoal
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.caller import OPEN_CALLS, TIME_TO_START, Caller
from shoal.recipes.grpo._rewards.reward import Failure, Reward
from shoal.recipes.grpo._rewards.reward_function import Group
from shoal.recipes.grpo._rewards.scores import Scores, part_names


class RewardPool:
    """The driver makes it, and gives it to workers. Each copy is for one event loop."""

    def __init__(self, mesh: shoal.Mesh[Reward] | None, options: Options) -> None:
        """There need be no mesh if there is no `--reward`."""
        self._options = options
        self._callers: list[Caller] = []
        self.sources: dict[str, str] = {}
        self.takes_environments = False
        if mesh is not None:
            pool = mesh.with_deadline(options.reward_timeout * TIME_TO_START).pool(limit=OPEN_CALLS)
            self.sources = mesh[0].one(Reward.sources)().result()
            self.takes_environments = mesh[0].one(Reward.takes_environments)().result()
            methods = mesh[0].one(Reward.methods)().result()
            self._callers = [Caller(pool, method, "score_async" in methods, options) for method in methods]

    async def score(self, group: Group) -> Scores:
        """One row, for a `Tally`. It raises if the reward is broken, and not for a completion's failure."""
        options, completions = self._options, group.completions
        scores = Scores(np.empty((1, len(completions))))
        parts = np.full((len(completions), len(options.rewards) + 1), np.nan)  # NaN where none applies
        copies = []
        for copy, one in enumerate(completions):
            if one.error is not None:
                scores.episode_failures[0, copy] = one.error
            elif one.reward is not None:
                parts[copy, -1] = one.reward
                copies.append(copy)
            elif options.rewards:
                copies.append(copy)
            elif not options.teacher:
                scores.episode_failures[0, copy] = "it gave no reward, and there is no --reward"

        for caller in self._callers if copies else []:
            outcome = await caller.score(group.only(copies))
            scores.logged += outcome.log.metrics
            scores.retried += outcome.retried
            for copy, values, extras in zip(copies, outcome.values, outcome.log.extras, strict=True):
                if extras:
                    scores.extras.setdefault((0, copy), {}).update(extras)
                if isinstance(values, Failure):
                    scores.failures.setdefault((0, copy), values.cause)
                else:
                    parts[copy, :-1] = np.fmax(parts[copy, :-1], values)  # of which one is NaN

        for copy in np.flatnonzero(np.isnan(parts[copies]).all(axis=1)).tolist():
            scores.failures.setdefault((0, copies[copy]), "it returned None")
        scores.rewards[0] = np.nansum(parts * [*options.reward_weights, 1], axis=1)
        for _, copy in scores.failures.keys() | scores.episode_failures.keys():
            scores.rewards[0, copy] = parts[copy] = np.nan
        scores.parts = dict(zip(part_names(options), parts.T[:, None], strict=True))
        return scores
