"""Asks the hosts, and measures between them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from shoal._engines.hosts import reach
from shoal._engines.hosts.host import Host, on_each
from shoal._errors import Error

from . import probes

T = TypeVar("T")
Pair = tuple[str, str]  # from, to

_SLOW_SHARE = 1 / 3
_MOST_RETRIED = 4
_EVERY_PAIR_UP_TO = 256  # hosts


@dataclass
class Measurements:
    engine: str = ""
    hosts: list[probes.HostInfo] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    unreachable: dict[Pair, str] = field(default_factory=dict)
    ring: dict[Pair, float] = field(default_factory=dict)  # bytes a second
    retries: dict[Pair, float] = field(default_factory=dict)  # each end of a slow link with a third host

    @property
    def good_rate(self) -> float:
        """The upper quartile, since one slow host is on two links, which in a small ring is most of them."""
        rates = sorted(self.ring.values())
        return rates[len(rates) * 3 // 4] if rates else 0

    def slow(self, rates: dict[Pair, float]) -> list[Pair]:
        """The slowest first."""
        bar = self.good_rate * _SLOW_SHARE
        return sorted((pair for pair in rates if rates[pair] < bar), key=rates.__getitem__)


class Prober:
    """A host that fails is noted and left out from then on, so that the others are still checked."""

    def __init__(self, engine: str, hosts: Sequence[Host]) -> None:
        self._measured = Measurements(engine)
        self._hosts = {host.name: host for host in hosts}

    def probe(self) -> Measurements:
        self._measured.hosts = list(self._ask(lambda host: host.run(probes.host_info)).values())
        if len(self._hosts) > 1:
            self._try_pairs()
            self._measure_ring()
        return self._measured

    def _try_pairs(self) -> None:
        pairs = reach.pairs_to_try(list(self._hosts.values()), few=_EVERY_PAIR_UP_TO)
        found = self._ask(lambda host: reach.troubles_of(host, pairs[host]))
        for name, troubles in found.items():
            self._measured.unreachable |= {(name, other.name): why for other, why in troubles.items()}

    def _measure_ring(self) -> None:
        measured = self._measured
        sources = self._ask(lambda host: host.run(probes.open_source))
        try:
            names = list(sources)
            measured.ring = self._measure(zip(names, names[1:] + names[:1], strict=True), sources)
            fastest_first = sorted(measured.ring, key=measured.ring.__getitem__, reverse=True)
            retried = []
            for sender, receiver in measured.slow(measured.ring)[:_MOST_RETRIED]:
                thirds = (name for pair in fastest_first for name in pair if name not in (sender, receiver))
                if third := next(thirds, None):
                    retried += [(sender, third), (third, receiver)]
            measured.retries = self._measure(dict.fromkeys(retried), sources)
        finally:
            with contextlib.suppress(Error):
                on_each(self._hosts.values(), lambda host: host.run(probes.close_source))

    def _measure(self, pairs: Iterable[Pair], sources: dict[str, tuple[str, int]]) -> dict[Pair, float]:
        rates = {}

        def measure(pair: Pair) -> None:
            sender, receiver = pair
            try:
                rates[pair] = self._hosts[receiver].run(probes.receive, sources[sender])
            except (Error, OSError) as error:
                self._measured.failures.append(f"{sender} cannot send to {receiver}: {error}")

        cut = self._measured.unreachable
        usable = [(a, b) for a, b in pairs if a != b and (a, b) not in cut and (b, a) not in cut]
        for some in _rounds(usable):
            by_receiver = {self._hosts[pair[1]]: pair for pair in some}
            on_each(by_receiver, lambda host: measure(by_receiver[host]))  # noqa: B023
        return {pair: rates[pair] for pair in usable if pair in rates}

    def _ask(self, question: Callable[[Host], T]) -> dict[str, T]:
        def ask(host: Host) -> T | Exception:
            try:
                return question(host)
            except (Error, OSError) as error:
                return error

        answers = {}
        for host, answer in on_each(self._hosts.values(), ask).items():
            if isinstance(answer, Exception):
                self._measured.failures.append(f"{host.name} could not be checked: {answer}")
                del self._hosts[host.name]
            else:
                answers[host.name] = answer
        return answers


def _rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """No host is in a round twice, so no stream shares its interface."""
    rounds: list[list[Pair]] = []
    busy: dict[str, set[int]] = {}  # each host's rounds
    for pair in pairs:
        taken = [busy.setdefault(name, set()) for name in pair]
        number = min(set(range(len(rounds) + 1)).difference(*taken))
        if number == len(rounds):
            rounds.append([])
        rounds[number].append(pair)
        for some in taken:
            some.add(number)
    return rounds
