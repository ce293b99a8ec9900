"""Brings the ranks of one member to a stop before the same reading() block."""

import math

from shoal._util import timeouts


class Alignment:
    """Each attempt gives the ranks the least and the most blocks to have opened since their last push.

    A rank may be in a block that another has held back, and wait for it in a collective. So while only some
    are ready, one more block is let in now and then. Once all are, those that are behind make up the rest.
    """

    def __init__(self, ranks: int) -> None:
        self.attempt = self.least = self.most = 0
        self._ranks = ranks
        self._counts: dict[int, int] = {}  # by worker
        self._ready: set[int] = set()
        self._pause, self._due = timeouts.PROMPT_MEMBER, math.inf

    def begin(self) -> None:
        self._pause = timeouts.PROMPT_MEMBER
        self._try(0, 0)

    def note(self, worker: int, attempt: int, count: int | None, is_ready: bool, now: float) -> None:
        """A rank that never opens a block has no count."""
        if attempt != self.attempt:
            return
        if count is not None:
            self._counts[worker] = count
        if is_ready:
            self._ready.add(worker)
            self._due = min(self._due, now + self._pause + (2 * timeouts.NEXT_BLOCK if self.least else 0))

    def is_done(self) -> bool:
        """A rank that is ready with fewer than the least has waited for its next block in vain."""
        if len(self._ready) < self._ranks or self.least != self.most:
            return False
        return len(set(self._counts.values())) <= 1 or max(self._counts.values()) <= self.least

    def try_again(self, now: float) -> bool:
        """True if there is a new attempt to tell the ranks of."""
        highest = max(self._counts.values(), default=0)
        if len(self._ready) == self._ranks:
            self._try(highest, highest)
        elif now >= self._due:
            self._pause *= 2
            self._try(0, max(highest, self.most) + 1)
        else:
            return False
        return True

    def _try(self, least: int, most: int) -> None:
        self.attempt, self.least, self.most = self.attempt + 1, least, most
        self._counts, self._ready, self._due = {}, set(), math.inf
