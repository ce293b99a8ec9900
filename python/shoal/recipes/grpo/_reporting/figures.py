"""A step's figures, by their names in the metrics."""

import statistics

from shoal.recipes.grpo._episodes.summary import Summary
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._training.batch import varies


def score_figures(name: str, scores: Scores) -> dict[str, float]:
    each = {f"{name}/{reward}": mean for reward, mean in scores.means.items()}
    logged = {f"{name}_log/{key}": mean for key, mean in scores.logged_means.items()}
    return {name: scores.mean, f"{name}_failures": len(scores.failures), **each, **logged}


def causes_of_wait(summary: Summary, options: Options) -> dict[str, float]:
    """A step waits for its slowest group: for that one's longest episode, and then for its rewards."""
    digest = summary.digest
    rewards = [seconds for seconds in summary.reward_seconds for _ in range(options.group)]
    sample, other, reward = max(
        zip(digest.sampling_seconds, digest.other_seconds, rewards, strict=True), key=sum
    )
    if options.is_interactive:
        return {"sample": sample, "tools": other, "reward": reward}
    return {"sample": sample + other, "reward": reward}


def step_figures(step: int, summary: Summary, options: Options) -> dict[str, float]:
    scores, digest = summary.scores, summary.digest
    figures: dict[str, float] = {}
    if options.has_reward:
        figures |= score_figures("reward", scores)
        figures |= {"reward_std": scores.deviation, "flat_groups": float((~varies(scores.rewards)).mean())}
    if options.resample:
        figures["resampled"] = len(summary.assignments) - options.prompts
    if options.is_interactive:
        figures |= {"turns": digest.turns / digest.episodes, "episode_failures": len(scores.episode_failures)}
        figures |= {f"count/{name}": count for name, count in sorted(digest.counts.items())}
        figures |= {f"ending/{name}": count for name, count in sorted(digest.endings.items())}
    ages = [step - 1 - oldest for oldest in digest.oldest if oldest is not None] or [0]
    waits = list(zip(digest.sampling_seconds, digest.other_seconds, strict=True))
    return figures | {
        "length": digest.tokens / digest.episodes,
        "truncated": digest.truncated / digest.episodes,
        "staleness": max(ages),
        "staleness_mean": statistics.fmean(ages),
        "staleness_bound": options.staleness,
        "seconds/in_samplers": max(digest.sampling_seconds),
        "episode_seconds/sampling": statistics.fmean(digest.sampling_seconds),
        "episode_seconds/tools": statistics.fmean(digest.other_seconds),
        "episode_seconds/reward": statistics.fmean(summary.reward_seconds),
        "episode_seconds/longest": max(map(sum, waits)),
    }
