"""Whether hosts can connect to each other."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from shoal._errors import Unreachable
from shoal._net.addresses import OVERRIDE
from shoal._net.handshake import connect
from shoal._util.words import first_few, indented

from .host import Host, ThisHost, on_each

ADVICE = f"Look for a firewall, or choose another network with {OVERRIDE}."
_MOST_SHOWN = 10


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
