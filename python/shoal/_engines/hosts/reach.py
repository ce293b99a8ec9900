"""Whether hosts can connect to each other."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from shoal._errors import Unreachable
from shoal._net.addresses import OVERRIDE
from shoal._net.handshake import connect
from shoal._util.words import first_few, indented

from .host import Host, ThisHost, on_each

ADVICE = f"Look for a firewall, or choose another network with {OVERRIDE}."
_MOST_SHOWN = 10


def pairs_to_try(
    hosts: Sequence[Host], reached: Mapping[Host, Collection[Host]] = {}, few: int = 32
) -> dict[Host, list[Host]]:
    """For each host, those that it should try and has not `reached`.

    Among `few` or less, that is all the others. Among more it is the one before and the one after it, and
    the first time also one halfway round, which is likely behind another switch.
    """
    count, pairs = len(hosts), {}
    for index, host in enumerate(hosts):
        known = reached.get(host, ())
        others = hosts
        if count > few:
            steps = (-1, 1) if known else (-1, 1, count // 2)
            others = [hosts[(index + step) % count] for step in steps]
        if untried := [other for other in others if other is not host and other not in known]:
            pairs[host] = untried
    return pairs


def troubles_of(host: Host, others: Sequence[Host]) -> dict[Host, str]:
    """Those that it cannot connect to, each with the reason."""
    troubles = host.run(_try_connecting, [other.listen_address for other in others])
    return {other: trouble for other, trouble in zip(others, troubles, strict=True) if trouble}


def refuse_unless_reached(pairs: Mapping[Host, Sequence[Host]], purpose: str) -> None:
    lines = [
        f"{host.name} ({host.listen_address[0]}) cannot reach {other.name} at {trouble}"
        for host, troubles in on_each(pairs, lambda host: troubles_of(host, pairs[host])).items()
        for other, trouble in troubles.items()
    ]
    if lines:
        raise Unreachable(f"{purpose}:{indented([*first_few(lines, _MOST_SHOWN), ADVICE])}")


def _try_connecting(host: ThisHost, listen_addresses: list[tuple[str, int]]) -> list[str]:
    """For each, why this host cannot connect to it, or nothing."""

    def attempt(listen_address: tuple[str, int]) -> str:
        try:
            connect(*listen_address).close()
        except Unreachable as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(attempt, listen_addresses))
