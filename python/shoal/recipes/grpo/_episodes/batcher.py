"""The trainers' end of the queue. It lives in their first process."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

import shoal
from shoal.recipes.grpo._episodes.group import Group
from shoal.recipes.grpo._episodes.summary import Digest, Shown
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.scores import Place
from shoal.recipes.grpo._training.batch import Batch, batch_to_score, is_truncated, make_batch

_TAKE_SECONDS = 1  # after which a take looks whether its item has been lost meanwhile


class Batcher:
    """The queue has groups in the order of their ends, and the driver says which ones a step takes."""

    def __init__(self, queue: shoal.Queue[Group], options: Options) -> None:
        self._queue, self._options = queue, options
        self._held: dict[int, Group] = {}
        self._has_advantages = False

    def fetch(self, tickets: list[int], oldest: int) -> list[int]:
        """Gives those that are lost. All were put. Tickets before `oldest` are of abandoned tries."""
        self._held = {ticket: group for ticket, group in self._held.items() if ticket >= oldest}
        missing = set(tickets) - self._held.keys()
        while missing and len(self._queue):
            take = self._queue.take(1)
            try:
                [group] = take.result(_TAKE_SECONDS)
            except shoal.HostLost:
                continue
            except shoal.WaitTimeout:
                take.cancel()
                continue
            self._held[group.ticket] = group
            missing.discard(group.ticket)
        return sorted(missing)

    def batch(self, tickets: list[int], rewards: NDArray[np.float64]) -> Batch:
        batch = make_batch([self._held[ticket].episodes for ticket in tickets], rewards, self._options)
        self._has_advantages = bool(batch.advantages.any())
        return batch

    def batch_to_score(self, tickets: list[int]) -> Batch:
        return batch_to_score([self._held[ticket].episodes for ticket in tickets])

    def digest(self, tickets: list[int], shown: Collection[Place]) -> Digest:
        """The last that is asked of these groups."""
        groups = [self._held.pop(ticket) for ticket in tickets]
        episodes = [episode for group in groups for episode in group.episodes]
        return Digest(
            episodes=len(episodes),
            tokens=sum(one.length for one in episodes),
            turns=sum(one.turns for one in episodes),
            truncated=sum(map(is_truncated, episodes)),
            counts=sum((one.counts for one in episodes), Counter()),
            endings=Counter(one.ending for one in episodes),
            oldest=[
                min((version for one in group.episodes for version in one.versions), default=None)
                for group in groups
            ],
            sampling_seconds=[one.sampling_seconds for one in episodes],
            other_seconds=[max(0, one.seconds - one.sampling_seconds) for one in episodes],
            texts_vary=any(len(set(group.texts)) > 1 for group in groups),
            has_advantages=self._has_advantages,
            shown={(row, copy): _shown(groups[row], copy) for row, copy in sorted(shown)},
        )


def _shown(group: Group, copy: int) -> Shown:
    one = group.episodes[copy]
    return Shown(
        group.texts[copy],
        is_truncated(one),
        one.ending,
        one.messages,
        one.versions,
        one.length,
        dict(one.counts),
        one.seconds,
    )
