"""A trainer's tensors, for the time of one call to connect or push."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from shoal import weights

Pairs = Iterable[tuple[str, Any]]
Read = Callable[[], weights.Weights | Pairs]


class Held:
    """A mapping is read once. A generator runs once for each sender, and may run collectives."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._mapping: weights.Weights | None = None
        self._unread: list[Pairs] = []
        self._passes: Iterator[Iterator[tuple[str, Any]]] = iter(())

    def take(self) -> None:
        given = self._read()
        if isinstance(given, Mapping):
            self._mapping = given
        else:
            self._unread = [given]

    def release(self) -> None:
        self._mapping, self._unread = None, []

    def only(self, names: Set[str] | None) -> weights.Weights | Pairs:
        """Within `passes`. Without names, all."""
        if self._mapping is not None:
            return {name: one for name, one in self._mapping.items() if names is None or name in names}
        return (pair for pair in next(self._passes) if names is None or pair[0] in names)

    @contextlib.contextmanager
    def passes(self, count: int) -> Iterator[None]:
        """Each is run to its end even if the block fails, or other ranks would wait in a collective."""
        self._passes, again = itertools.tee(
            self._pass() for _ in range(count if self._mapping is None else 0)
        )
        try:
            yield
        except Exception:
            with contextlib.suppress(Exception):  # another rank may have died, which the push says better
                collections.deque(itertools.chain.from_iterable(again), 0)
            raise

    def _pass(self) -> Iterator[tuple[str, Any]]:
        given = self._unread.pop() if self._unread else self._read()
        assert not isinstance(given, Mapping)
        return iter(given)
