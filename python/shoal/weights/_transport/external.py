"""Makes an end's external transport. Only this imports them, and with them torch."""

from typing import Any

from .._plan.description import Part
from .interface import Carrier, External
from .peers import Peers


def external_of(part: Part, peers: Peers, group: Any) -> External | None:
    """None if the core carries all of this end's pairs."""
    choices = peers.choices
    own = part.index + (0 if part.is_sender else len(part.senders))
    if not choices.external or own not in choices.topology.ends:
        return None
    from .bootstrap import Bootstrap
    from .buckets import Buckets
    from .detour import ReceiverDetour, SourceDetour
    from .nixl_agent import NixlAgent
    from .process_group import GivenGroup, OwnGroups

    name, topology = choices.external.name, choices.topology
    carrier: Carrier
    if group is not None:
        carrier = GivenGroup(group, topology)
    else:
        bootstrap = Bootstrap(topology.ends, own, peers.connections, peers.name)
        carrier = NixlAgent(bootstrap) if name == "nixl" else OwnGroups(name, topology, bootstrap)
    place, layouts = (topology, own, peers.connections, peers.name), enumerate(part.targets, topology.senders)
    detour = SourceDetour(*place, dict(layouts)) if part.is_sender else ReceiverDetour(*place)
    return Buckets(part, topology, own, carrier, detour)
