"""The workloads and Shoal's targets."""

from dataclasses import dataclass, field

from benchmarks.outcomes import Metric
from benchmarks.weights.models import GPT2, LARGE, Model


@dataclass(frozen=True)
class Setup:
    """What is pushed, and between how many ranks."""

    model: Model = GPT2
    sources: int = 1  # more than one hold DTensors, as under FSDP
    targets: int = 1  # more than one are tensor parallel, or else replicas
    are_replicas: bool = False
    is_shared: bool = False
    changed: float | None = None  # for a delta, the share of the elements that change in each round
    device: str = "cpu"


@dataclass(frozen=True)
class Workload:
    metrics: list[Metric]
    setup: Setup = Setup()
    # Those who also give the first metric, and how many times their speed Shoal is to reach.
    rivals: dict[str, float | None] = field(default_factory=dict)
    own: str = "shoal"  # the system that the targets are for


def _planning(side: str) -> list[Metric]:
    return [
        Metric(f"70,000 tensors, a {side} rank: describe", "s"),
        Metric(f"70,000 tensors, a {side} rank: plan", "s"),
        Metric(f"70,000 tensors, a {side} rank: both", "s", at_most=2),
    ]


WORKLOADS = {
    "push": Workload(
        [Metric("GPT-2, actor to actor", "ms")],
        rivals={"gloo": 5, "ray-direct": 6, "ray-store": 20, "memcpy": None},
    ),
    "ray-transport": Workload(
        [Metric("GPT-2, Ray actor to Ray actor", "ms")], rivals={"ray-direct": 3}, own="ray-shoal"
    ),
    "shared": Workload([Metric("GPT-2, from shared memory", "ms")], Setup(is_shared=True), {"memcpy": 0.8}),
    "reshard": Workload(
        [Metric("GPT-2, 4 FSDP to 2 tensor-parallel ranks", "ms")], Setup(sources=4, targets=2), {"gloo": 5}
    ),
    "memory": Workload(
        [Metric(f"2.5 GB, extra memory in the {side}", "MiB", at_most=256) for side in ("source", "target")],
        Setup(LARGE),
    ),
    "delta": Workload(
        [Metric("GPT-2, a delta of 2%", "ms"), Metric("GPT-2, a delta of 2%: bytes moved", "%", at_most=7)],
        Setup(changed=0.02),
    ),
    "plan": Workload([*_planning("source"), *_planning("target")]),
}
