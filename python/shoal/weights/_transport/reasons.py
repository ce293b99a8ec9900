"""The words in which a report says what carried a push, and why nothing better did."""

from .peers import Peers

NOT_OFFERED = "a generator gives them, or their source is on no GPU"
NOT_FORWARDED = "a host could not reach the one that was to forward to it, so sources fed it"
_STAGED = "tensors on GPUs went through host memory"


def by_transport(
    peers: Peers, *, uses_ipc: bool, uses_memory: bool, has_staged: bool, why_no_ipc: str
) -> dict[str, str]:
    used = dict(set(peers.chosen.values()))
    if uses_ipc:
        used.setdefault("cuda_ipc", "the tensors are on GPUs of one host")
        near = used.pop("shared_memory", "the ends are on one host")
        used |= {"shared_memory": near} if uses_memory else {}
    if has_staged and "tcp" in used:
        used["tcp"] += f"; {_STAGED}"
    if why_no_ipc and "shared_memory" in used:
        used["shared_memory"] += f"; {_STAGED}, since {why_no_ipc}"
    return used


def why_staged(peers: Peers, why_no_ipc: str) -> str:
    if peers.choices.forced == "shared_memory":
        return "CUDA IPC was ruled out"
    return why_no_ipc if peers.near else "the other side is on other hosts"


def why_not_exported(trouble: str, *, has_offered: bool) -> str:
    if not has_offered:
        return "a generator gives them"
    return trouble or "a target is on no GPU, on another host, or cannot reach this GPU"


def why_not_imported(trouble: str, peers: Peers) -> str:
    return trouble or NOT_OFFERED + ("" if len(peers.near) == len(peers.chosen) else " of this host")
