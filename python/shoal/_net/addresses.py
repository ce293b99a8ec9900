"""This host's addresses. Host names are never looked up, since one often resolves to loopback."""

import ipaddress
import os
from collections.abc import Sequence

from shoal import _core
from shoal._errors import Error

OVERRIDE = "SHOAL_ADDRESS"

_BRIDGES = ("docker", "br-", "virbr", "cni", "podman", "lxc", "lxd", "veth", "flannel", "cali", "kube")


def own_addresses(preferred: Sequence[str] = ()) -> list[str]:
    """Those that peers are likeliest to reach come first."""
    found = [(name, ipaddress.ip_address(text)) for name, text in _core.interfaces()]
    found = [(name, address) for name, address in found if not address.is_link_local]
    found.sort(
        key=lambda pair: (
            pair[1].is_loopback,
            str(pair[1]) not in preferred,
            pair[0].startswith(_BRIDGES),
            pair[1].version,
        )
    )
    if not (wanted := os.environ.get(OVERRIDE)):
        return [str(address) for _, address in found]
    try:
        network = ipaddress.ip_network(wanted, strict=False)
        chosen = [str(address) for _, address in found if address in network]
    except ValueError:
        chosen = [str(address) for name, address in found if name == wanted]
    if not chosen:
        there = ", ".join(f"{address} ({name})" for name, address in found)
        raise Error(f"{OVERRIDE}={wanted!r} is no interface or network of this host, which has {there}")
    return chosen


def in_words(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
