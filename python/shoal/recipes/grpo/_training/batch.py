"""Turns episodes and their rewards into what trainers need. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.variants import variant_of
from shoal.rollouts import Episode, Trace

_EPSILON = 1e-4
_OVERLONG_SHARE = 5  # DAPO's paper penalises the last fifth of the allowed tokens

Role: TypeAlias = Literal["sampler", "reference", "teacher"]


@dataclass(frozen=True)
class Tail:
    """A trace, less the prefix that its group shares."""

    copy: int  # its episode's place in the group
    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]  # whether each was sampled
    log_probs: dict[Role, NDArray[np.float32]]  # of the sampled ones, by each role that has seen them


@dataclass(frozen=True)
class Batch:
    """Rows are groups, so no cut splits one. The loss is a sum, so no cut changes the gradient."""

    prefixes: list[NDArray[np.int64]]  # what all of a group's traces were given before their first sample
    tails: list[list[Tail]]  # of the episodes that have a weight, in their order
    lengths: NDArray[np.int64]  # [group, copy]; sampled tokens, in all of an episode's traces
    advantages: NDArray[np.float32]  # [group, copy]
    weights: NDArray[np.float32]  # of each of an episode's sampled tokens; 0 with nothing to compute
    cost: NDArray[np.int64]  # [group]; the tokens to compute


def make_batch(groups: list[list[Episode]], rewards: NDArray[np.float64], options: Options) -> Batch:
    """An episode with no turn, or a reward of NaN, is left out of everything, the group's mean included."""
    variant, lengths = variant_of(options), _lengths(groups)
    rewards = np.where(lengths > 0, rewards, np.nan)
    counted = ~np.isnan(rewards)
    if variant.drops_equal_groups:
        counted &= varies(rewards)
    if variant.penalises_overlong:
        spent = np.array([[_spent(one, options.max_new_tokens) for one in group] for group in groups])
        rewards = rewards + overlong_penalties(spent, options.max_new_tokens)
    advantages = group_advantages(np.where(counted, rewards, np.nan), scaled=variant.scales_advantages)
    trained = counted
    if options.mask_truncated:  # as in TRL, a masked episode still counts in its group's mean, and as one
        trained = counted & ~np.array([list(map(is_truncated, group)) for group in groups])

    divisor = {
        "episodes": lengths * counted.sum(),
        "tokens": lengths[trained].sum(),
        "allowed tokens": options.max_new_tokens * counted.sum(),
    }[variant.mean_over]
    # Without a KL term or a teacher, no advantage means no gradient.
    computed = trained if options.kl or options.teacher else trained & (advantages != 0)
    return _batch(groups, lengths, advantages, computed / np.maximum(divisor, 1))


def batch_to_score(groups: list[list[Episode]]) -> Batch:
    """Every sampled token, for `Reference.mean_log_probs`."""
    lengths = _lengths(groups)
    return _batch(groups, lengths, np.zeros(lengths.shape), np.sign(lengths))


def is_truncated(episode: Episode) -> bool:
    return episode.ending in ("length", "overflow")


def _lengths(groups: list[list[Episode]]) -> NDArray[np.int64]:
    return np.array([[episode.length for episode in group] for group in groups], np.int64)


def _spent(episode: Episode, allowed: int) -> int:
    """Of `--max-new-tokens`, which counts tool output too. Output that did not fit is in no trace."""
    spent = sum(len(trace.mask) - trace.mask.index(True) for trace in episode.traces)
    return allowed if episode.ending == "overflow" else min(spent, allowed)


def _batch(
    groups: list[list[Episode]],
    lengths: NDArray[np.int64],
    advantages: NDArray[np.float64],
    weights: NDArray[np.float64],
) -> Batch:
    prefixes, tails, cost = [], [], []
    for group, of_group in zip(groups, weights, strict=True):
        prompts = [trace.tokens[: trace.mask.index(True)] for episode in group for trace in episode.traces]
        prefixes.append(prefix := _common_prefix(prompts))
        kept = np.flatnonzero(of_group).tolist()
        tails.append([_tail(trace, copy, len(prefix)) for copy in kept for trace in group[copy].traces])
        cost.append(sum(len(tail.tokens) for tail in tails[-1]) + len(prefix) * bool(kept))
    shares = advantages.astype(np.float32), weights.astype(np.float32)
    return Batch(prefixes, tails, lengths, *shares, np.array(cost, np.int64))


def _common_prefix(prompts: Sequence[list[int]]) -> NDArray[np.int64]:
    first, last = min(prompts, default=[]), max(prompts, default=[])  # in sorted order, these differ soonest
    shared = next((at for at, token in enumerate(first) if token != last[at]), len(first))
    return np.array(first[:shared], np.int64)


def _tail(trace: Trace, copy: int, start: int) -> Tail:
    mask = np.array(trace.mask[start:], np.bool_)
    sampled = np.array(trace.log_probs[start:], np.float32)[mask]
    return Tail(copy, np.array(trace.tokens[start:], np.int64), mask, {"sampler": sampled})


def group_advantages(rewards: NDArray[np.float64], *, scaled: bool) -> NDArray[np.float64]:
    """Each reward against the others for its prompt; 0 for a NaN. Both are [group, copy]."""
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
