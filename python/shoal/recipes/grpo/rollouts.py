"""The batch that flows from samplers to rewards to trainers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rollouts:
    """A row is a prompt with its whole group of completions, so no cut between ranks can split a group.

    NumPy rather than torch, which the reward workers then need not import.
    """

    prompts: list[list[int]]  # as tokens
    answers: list[str]
    texts: list[list[str]]  # the completions, decoded
    tokens: NDArray[np.int64]  # [prompt, completion, position]; 0 past a completion's length
    log_probs: NDArray[np.float32]  # of those tokens, under the policy that sampled them
    lengths: NDArray[np.int64]  # [prompt, completion]; counts the stop token
    rewards: NDArray[np.float32]  # [prompt, completion]; 0 until scored
