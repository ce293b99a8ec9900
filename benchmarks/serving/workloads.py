"""The workloads and Shoal's targets."""

from dataclasses import dataclass

from benchmarks.outcomes import Metric

SYSTEMS = {
    "shoal": "benchmarks.serving.with_shoal",
    "ray": "benchmarks.serving.with_ray",
    "transfer-queue": "benchmarks.serving.with_transfer_queue",
}
ITEM_BYTES = (32, 1 << 10, 16 << 10, 1 << 20, 4 << 20)
FEW, MANY = 1000, 10_000  # open calls


@dataclass(frozen=True)
class Workload:
    metrics: list[Metric]
    systems: tuple[str, ...] = ("shoal",)
    is_on_hosts: bool = False


def _items(where: str, small: dict[str, float], large: dict[str, float]) -> list[Metric]:
    return [
        Metric(f"A small item, {where}", "µs", small),
        Metric(f"A small item of a group, {where}", "µs"),
        Metric(f"A 1 MiB trajectory, {where}", "µs", large),
        Metric(f"A 1 MiB trajectory of a group, {where}", "µs"),
    ]


def _growth(state: str) -> list[Metric]:
    each = [Metric(f"Each of {count:,} calls that {state}", "µs") for count in (FEW, MANY)]
    return [*each, Metric(f"Calls that {state}: the second over the first", "ratio", at_most=1)]


WORKLOADS = {
    "pool": Workload(
        [
            Metric("An empty call to a pool", "µs", {"ray": 50}),
            Metric("Long-tailed work, over ideal list scheduling", "%", at_most=5),
        ],
        ("shoal", "ray"),
    ),
    "hang": Workload([Metric("Failures among 20 calls, of which one hangs", "calls", at_most=1)]),
    "open": Workload([*_growth("run at once"), *_growth("wait for a member")]),
    "queue": Workload(_items("on one host", {"ray": 30}, {"ray": 10}), tuple(SYSTEMS)),
    "queue-hosts": Workload(_items("between hosts", {}, {}), tuple(SYSTEMS), is_on_hosts=True),
    "driver-bytes": Workload(
        [
            *(Metric(f"The driver's traffic for an item of {size:,} bytes", "bytes") for size in ITEM_BYTES),
            Metric("The most of those over the first", "ratio", at_most=1.25),
        ],
        is_on_hosts=True,
    ),
}
