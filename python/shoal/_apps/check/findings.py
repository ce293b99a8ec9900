"""What the measurements mean. A fault would break a job, and a warning may be as it was meant."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shoal._engines.hosts.reach import ADVICE

from .measuring import Measurements, Pair
from .probes import HostInfo

_MOST_NAMED = 6
_FEW_FILES = 4096
_FEW_PROCESSES = 1024
_LITTLE_SHARED_MEMORY = 2**30


class Finding(NamedTuple):
    is_fault: bool
    hosts: list[str]  # the odd ones out
    text: str


def findings_of(measured: Measurements) -> list[Finding]:
    """Faults first."""
    found = [
        *(Finding(True, [], text) for text in measured.failures),
        *_cuts(measured.unreachable),
        *_differences(measured.hosts),
        *_shortages(measured.hosts),
        *_slowness(measured),
    ]
    return sorted(found, key=lambda finding: not finding.is_fault)


def in_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.{int(count < 2**24)}f} MiB"


def _cuts(unreachable: dict[Pair, str]) -> Iterator[Finding]:
    """Takes first the host that is in most pairs, so that a host that is cut off is named once."""
    left = dict(unreachable)
    while left:
        [(host, _)] = Counter(itertools.chain(*left)).most_common(1)
        its = {pair: left.pop(pair) for pair in list(left) if host in pair}
        outward, inward = [b for a, b in its if a == host], [a for a, b in its if b == host]
        ways = {
            "cannot reach, or be reached by,": [name for name in outward if name in inward],
            "cannot reach": [name for name in outward if name not in inward],
            "cannot be reached by": [name for name in inward if name not in outward],
        }
        for way, others in ways.items():
            if others:
                why = its.get((host, others[0])) or its[others[0], host]
                odd = [host] if others[1:] else [host, *others]
                yield Finding(True, odd, f"{host} {way} {_named(others)} ({why}). {ADVICE}")


def _differences(hosts: Sequence[HostInfo]) -> Iterator[Finding]:
    def differ(is_fault: bool, among: Sequence[HostInfo], has: Callable[[HostInfo], str]) -> list[Finding]:
        groups: dict[str, list[str]] = {}
        for host in among:
            groups.setdefault(has(host), []).append(host.name)
        if len(groups) < 2:
            return []
        usual, *odd = sorted(groups, key=lambda value: -len(groups[value]))
        theirs = "; ".join(_have(groups[value], value) for value in odd)
        names = [name for value in odd for name in groups[value]]
        return [Finding(is_fault, names, f"{theirs}, but {_have(groups[usual], usual)}.")]

    with_torch = [host for host in hosts if host.torch]
    # Pickled code needs the same minor version.
    yield from differ(True, hosts, lambda host: f"Python {host.python.rpartition('.')[0]}") or differ(
        False, hosts, lambda host: f"Python {host.python}"
    )
    yield from differ(True, with_torch, lambda host: f"torch {str(host.torch).partition('+')[0]}") or differ(
        False, hosts, lambda host: f"torch {host.torch}" if host.torch else "no torch"
    )
    yield from differ(False, hosts, lambda host: f"{host.cpus} CPU{'s' * (host.cpus != 1)}")
    counted = [host for host in hosts if not host.gpu_trouble]
    yield from differ(False, counted, lambda host: f"{host.gpus} GPU{'s' * (host.gpus != 1)}")


def _shortages(hosts: Sequence[HostInfo]) -> Iterator[Finding]:
    for trouble in dict.fromkeys(host.gpu_trouble for host in hosts if host.gpu_trouble):
        names = [host.name for host in hosts if host.gpu_trouble == trouble]
        yield Finding(True, names, f"on {_named(names)}, {trouble}")
    lacks: dict[str, Callable[[HostInfo], bool]] = {
        f"a limit of under {_FEW_FILES} open files. Raise `ulimit -Hn`.": (
            lambda host: host.open_files < _FEW_FILES
        ),
        f"room for under {_FEW_PROCESSES} more processes and threads. Raise `ulimit -Hu` or pids.max.": (
            lambda host: host.processes is not None and host.processes < _FEW_PROCESSES
        ),
        f"under {in_bytes(_LITTLE_SHARED_MEMORY)} free in /dev/shm, which DataLoader and NCCL use.": (
            lambda host: host.shared_memory < _LITTLE_SHARED_MEMORY
        ),
    }
    for lack, applies in lacks.items():
        if names := [host.name for host in hosts if applies(host)]:
            yield Finding(False, names, _have(names, lack))


def _slowness(measured: Measurements) -> Iterator[Finding]:
    """A host is to blame if it is slow with two different partners."""
    in_ring, retries = measured.slow(measured.ring), measured.slow(measured.retries)
    for pair in in_ring:
        rates = f"{in_bytes(measured.ring[pair])}/s, where a good link has {in_bytes(measured.good_rate)}/s."
        blamed = [
            Finding(False, [pair[end]], f"{pair[end]} {verb} at {rates}")
            for end, verb in enumerate(["sends", "receives"])
            if any(other != pair and other[end] == pair[end] for other in retries)
        ]
        yield from blamed or [Finding(False, [*pair], f"the link from {pair[0]} to {pair[1]} has {rates}")]


def _have(names: Sequence[str], what: str) -> str:
    return f"{_named(names)} {'have' if names[1:] else 'has'} {what}"


def _named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more
