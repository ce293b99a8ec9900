"""The workloads and Shoal's targets."""

from benchmarks.outcomes import Metric
from benchmarks.rollouts import plan

SYSTEMS = ("shoal", "ray")
ON_RAY = {"turn"}
NEED_A_TOKENIZER = {"turn-messages", "turn-http"}
TOKENIZER, TOKENIZER_VARIABLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "BENCHMARK_TOKENIZER"


def _training(tail: str) -> list[Metric]:
    return [
        Metric(f"{tail}: the synchronous run", "s"),
        Metric(f"{tail}: its time over its ideal", "%"),
        Metric(f"{tail}: the asynchronous run", "s"),
        Metric(f"{tail}: its time over the synchronous run's", "ratio", at_most=round(1 / 2.8, 3)),
        Metric(f"{tail}: its time over its ideal", "%", at_most=10),
        Metric(f"{tail}: its trainers' idle time", "%", at_most=10),
        Metric(f"{tail}: long groups in the data", "%"),
        Metric(f"{tail}: long groups in training", "%"),
        Metric(f"{tail}: the stalest token", "steps", at_most=plan.STALENESS),
    ]


def _turn(way: str, **rivals: float) -> list[Metric]:
    return [Metric(f"CPU for a turn {way}", "µs", rivals), Metric(f"All turns {way}", "s")]


WORKLOADS = {
    **{tail: _training(tail) for tail in plan.TAILS},
    "turn": _turn("in tokens", ray=10),
    "turn-messages": _turn("in messages"),
    "turn-http": _turn("over HTTP"),
}
