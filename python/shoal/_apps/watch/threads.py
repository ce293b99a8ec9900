"""Thread counts beside their limits."""

from collections.abc import Iterable, Mapping
from typing import Any

ADVICE = (
    "For fewer threads, set OMP_NUM_THREADS=1, and start Ray with RAY_core_worker_num_server_call_thread=1 "
    "and RAY_worker_num_grpc_internal_threads=1 (in older releases, RAY_num_grpc_threads=1)."
)

_MOST_HOSTS = 4
_LEAST_ROOM = 256


def lines(workers: Iterable[Mapping[str, Any]], limits: Mapping[str, tuple[int, str] | None]) -> list[str]:
    """The hosts that have the least room come first."""
    counts: dict[str, list[int]] = {}
    for worker in workers:
        counts.setdefault(worker["host"], []).append(worker["thread_count"])
    hosts = sorted(counts, key=lambda host: ((limits.get(host) or (1 << 62,))[0], -sum(counts[host])))
    found = [_line(host, counts[host], limits.get(host)) for host in hosts[:_MOST_HOSTS]]
    return [*found, ADVICE] if found else []


def warning(host: str, limit: tuple[int, str] | None) -> str:
    if limit is None or limit[0] >= _LEAST_ROOM:
        return ""
    return f"{host} has room for only {limit[0]} more threads. {limit[1]}\n  {ADVICE}"


def _line(host: str, counts: list[int], limit: tuple[int, str] | None) -> str:
    workers = f"{len(counts)} workers, up to {max(counts)} each" if counts[1:] else "1 worker"
    return f"Threads on {host}: {sum(counts)} in {workers}. {limit[1] if limit else 'No limit is set.'}"
