"""What samplers return."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rollouts:
    """A row is a prompt with its whole group of completions, so no cut between ranks can split a group."""

    prompts: list[list[int]]  # as tokens
    texts: list[list[str]]  # the completions, decoded
    tokens: NDArray[np.int64]  # [prompt, completion, position]; 0 past a completion's length
    log_probs: NDArray[np.float32]  # of those tokens, under the policy that sampled them
    lengths: NDArray[np.int64]  # [prompt, completion]; counts the stop token
    truncated: NDArray[np.bool_]  # [prompt, completion]; whether the limit came before a stop token
    steps_learnt: NDArray[np.int64]  # [prompt]; by the weights that sampled it
    seconds: NDArray[np.float64]  # [prompt]; that its sampler took for all of its rows

    def __add__(self, later: "Rollouts") -> "Rollouts":
        arrays = "tokens", "log_probs", "lengths", "truncated", "steps_learnt"
        return Rollouts(
            self.prompts + later.prompts,
            self.texts + later.texts,
            seconds=np.concatenate([self.seconds, self.seconds.max() + later.seconds]),
            **{name: np.concatenate([getattr(self, name), getattr(later, name)]) for name in arrays},
        )
