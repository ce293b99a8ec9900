"""The evaluator mesh's actor: plays episodes in Gymnasium with the weights that were last pushed to it."""

import gymnasium
from torch import Tensor, nn

from shoal.recipes.offline._environment import Environment
from shoal.recipes.offline._options import Options
from shoal.recipes.offline.policy import Policy

_AT_ONCE = 10  # episodes that share each pass through the network


class Evaluator:
    def __init__(self, env: Environment, options: Options) -> None:
        self._policies = {name: Policy(env.spaces, options._hidden) for name in options._algorithms}
        self._envs = [gymnasium.make(env.spec) for _ in range(_AT_ONCE)]

    def weights(self) -> dict[str, Tensor]:
        return nn.ModuleDict({name: policy._network for name, policy in self._policies.items()}).state_dict()

    def policy(self, algorithm: str) -> Policy:
        return self._policies[algorithm]

    def play(self, seeds: list[int], algorithm: str) -> list[float]:
        """The return of one episode for each seed."""
        groups = (seeds[start : start + _AT_ONCE] for start in range(0, len(seeds), _AT_ONCE))
        return [total for group in groups for total in self._play_together(self._policies[algorithm], group)]

    def __shoal_shutdown__(self) -> None:
        for env in self._envs:
            env.close()

    def _play_together(self, policy: Policy, seeds: list[int]) -> list[float]:
        returns = [0.0] * len(seeds)
        playing = {index: self._envs[index].reset(seed=seed)[0] for index, seed in enumerate(seeds)}
        while playing:
            actions = policy.act_on_each(list(playing.values()))
            for index, action in zip(list(playing), actions, strict=True):
                playing[index], reward, terminal, timed_out, _ = self._envs[index].step(action)
                returns[index] += float(reward)
                if terminal or timed_out:
                    del playing[index]
        return returns
