"""Which of a host's addresses others can reach."""

import socket


def address_toward(peer: str) -> str:
    """The one from which this host reaches `peer`. Nothing is sent."""
    family, kind, _, _, endpoint = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(endpoint)
        return str(probe.getsockname()[0])
