"""Finds the pages that hold the start of a prompt."""

import hashlib
from array import array
from typing import NamedTuple

from shoal.rollouts._samplers.transformers.pages import PAGE, Pages


class Match(NamedTuple):
    whole: list[int]  # pages to share
    source: int | None  # a page whose first slots hold what comes next, to copy
    tokens: int  # that need not be computed. A prompt's last one always is, for its logits.


class Prefix:
    """A page's name is a hash of its cohort and of all tokens up to its last."""

    def __init__(self, tokens: list[int], cohort: str | None) -> None:
        self._tokens = array("q", tokens)
        self._whole = [hashlib.sha256(repr(cohort).encode()).digest()]  # the first is of no tokens
        for end in range(PAGE, len(tokens) + 1, PAGE):
            self._whole.append(self._hash(end - PAGE, end))

    def find(self, cache: Pages) -> Match:
        last = len(self._tokens) - 1
        whole: list[int] = []
        for name in self._whole[1 : last // PAGE + 1]:
            if (page := cache.find(name)) is None:
                break
            whole.append(page)
        start = len(whole) * PAGE
        for end in range(min(start + PAGE - 1, last + 1), start, -1):
            if (page := cache.find(self._hash(start, end))) is not None:
                return Match(whole, page, min(end, last))
        return Match(whole, None, start)

    def name_whole_pages(self, cache: Pages, table: list[int]) -> None:
        for name, page in zip(self._whole[1:], table, strict=False):
            cache.name(page, name)

    def name_last_page(self, cache: Pages, table: list[int]) -> None:
        """Only once it is written, since it is copied before a pass. Its later slots may still change."""
        whole, rest = divmod(len(self._tokens), PAGE)
        if rest:
            cache.name(table[whole], self._hash(whole * PAGE, len(self._tokens)))

    def _hash(self, start: int, end: int) -> bytes:
        return hashlib.sha256(self._whole[start // PAGE] + self._tokens[start:end].tobytes()).digest()
