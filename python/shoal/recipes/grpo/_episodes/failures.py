"""Stops a run in which most episodes fail."""

from collections import Counter, deque

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo._rewards.scores import Scores

_BATCHES = 3  # that are looked at together, so that one unlucky step stops nothing
_CAUSES_SHOWN = 3


class EpisodeFailures:
    def __init__(self) -> None:
        self._recent: deque[tuple[list[str], int]] = deque(maxlen=_BATCHES)  # causes, and episodes

    def stop_if_most(self, scores: Scores) -> None:
        """Of a step or an evaluation. If all of the first fail, the run is refused."""
        self._recent.append((list(scores.episode_failures.values()), scores.rewards.size))
        causes = [cause for failed, _ in self._recent for cause in failed]
        episodes = sum(count for _, count in self._recent)
        if len(self._recent) == 1 and len(causes) == episodes:
            raise BadInput(f"each of the first {episodes} episodes failed: {' '.join(causes[0].split())}")
        failing = sum(2 * len(failed) > count for failed, count in self._recent)
        if len(self._recent) == _BATCHES and 2 * failing > _BATCHES and 2 * len(causes) > episodes:
            commonest = Counter(causes).most_common(_CAUSES_SHOWN)
            raise shoal.Error(
                f"{len(causes)} of the last {episodes} episodes failed, so the run stops:"
                + "".join(f"\n  {count} x {cause}" for cause, count in commonest)
            )
