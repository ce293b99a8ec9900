"""Whether hosts can connect to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from shoal._errors import Unreachable
from shoal._net.addresses import OVERRIDE
from shoal._net.handshake import connect
from shoal._util.words import first_few

from .host import Host, ThisHost, on_each

_MOST_SHOWN = 10


def troubles_between(pairs: Mapping[Host, Sequence[Host]]) -> list[str]:
    """A line for each host that cannot connect to one of its others."""
    found = on_each(
        pairs, lambda host: host.run(try_connecting, [other.listen_address for other in pairs[host]])
    )
    return [
        f"{host.name} ({host.listen_address[0]}) cannot reach {other.name} at {trouble}"
        for host, troubles in found.items()
        for other, trouble in zip(pairs[host], troubles, strict=True)
        if trouble
    ]


def refuse_unless_reached(pairs: Mapping[Host, Sequence[Host]], purpose: str) -> None:
    if troubles := troubles_between(pairs):
        hint = f"Look for a firewall, or choose another network with {OVERRIDE}."
        raise Unreachable("\n  ".join([f"{purpose}:", *first_few(troubles, _MOST_SHOWN), hint]))


def try_connecting(host: ThisHost, listen_addresses: list[tuple[str, int]]) -> list[str]:
    """For each, why this host cannot connect to it, or nothing."""

    def attempt(listen_address: tuple[str, int]) -> str:
        try:
            connect(*listen_address).close()
        except Unreachable as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(attempt, listen_addresses))
