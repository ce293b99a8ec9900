"""Turns rewards into what trainers need: each completion's advantage, and its share of the loss."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._training.variants import variant_of

_EPSILON = 1e-4
_OVERLONG_SHARE = 5  # DAPO's paper penalises the last fifth of the allowed tokens


@dataclass(frozen=True)
class Batch:
    """Rows are groups, as in `Rollouts`. The loss is a sum over tokens, so no cut changes the gradient."""

    prompts: list[list[int]]
    tokens: NDArray[np.int64]
    lengths: NDArray[np.int64]
    sampled_log_probs: NDArray[np.float32]
    reference_log_probs: NDArray[np.float32]  # 0 until the reference mesh fills them in
    teacher_log_probs: NDArray[np.float32]  # likewise
    advantages: NDArray[np.float32]  # [prompt, completion]
    weights: NDArray[np.float32]  # of each of a completion's tokens; 0 where there is nothing to compute
    cost: NDArray[np.int64]  # [prompt]; the tokens to compute


def make_batch(rollouts: Rollouts, rewards: NDArray[np.float64], options: Options) -> Batch:
    """A reward of NaN leaves its completion out of everything, the group's mean included."""
    variant, lengths = variant_of(options), rollouts.lengths
    counted = ~np.isnan(rewards)
    if variant.drops_equal_groups:
        counted &= varies(rewards)
    if variant.penalises_overlong:
        rewards = rewards + overlong_penalties(lengths, options.max_new_tokens)
    advantages = group_advantages(np.where(counted, rewards, np.nan), scaled=variant.scales_advantages)
    # As in TRL, a masked completion still counts in its group's mean, and as a completion.
    trained = counted & ~rollouts.truncated if options.mask_truncated else counted

    divisor = {
        "completions": lengths * counted.sum(),
        "tokens": lengths[trained].sum(),
        "allowed tokens": options.max_new_tokens * counted.sum(),
    }[variant.mean_over]
    # Without a KL term or a teacher, no advantage means no gradient.
    computed = trained if options.kl or options.teacher else trained & (advantages != 0)
    prompt_lengths = np.array(list(map(len, rollouts.prompts)))
    return Batch(
        prompts=rollouts.prompts,
        tokens=rollouts.tokens,
        lengths=lengths,
        sampled_log_probs=rollouts.log_probs,
        reference_log_probs=np.zeros_like(rollouts.log_probs),
        teacher_log_probs=np.zeros_like(rollouts.log_probs),
        advantages=advantages.astype(np.float32),
        weights=(computed / np.maximum(divisor, 1)).astype(np.float32),
        cost=(lengths * computed).sum(axis=1) + computed.any(axis=1) * prompt_lengths,
    )


def group_advantages(rewards: NDArray[np.float64], *, scaled: bool) -> NDArray[np.float64]:
    """Each reward against the others for its prompt; 0 for a NaN. Both are [prompt, completion]."""
    scored = ~np.isnan(rewards)
    count = scored.sum(axis=1, keepdims=True)
    mean = np.nansum(rewards, axis=1, keepdims=True) / np.maximum(count, 1)
    centred = np.where(scored & varies(rewards), rewards - mean, 0.0)
    deviation = np.sqrt(np.square(centred).sum(axis=1, keepdims=True) / np.maximum(count - 1, 1))
    return centred / (deviation + _EPSILON) if scaled else centred


def overlong_penalties(lengths: NDArray[np.int64], longest: int) -> NDArray[np.float64]:
    """From 0 to -1 over the last of the allowed tokens."""
    room = longest // _OVERLONG_SHARE
    return np.minimum(longest - room - lengths, 0) / np.float64(max(room, 1))


def varies(rewards: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each group, as a column."""
    return np.asarray(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))[:, None]
