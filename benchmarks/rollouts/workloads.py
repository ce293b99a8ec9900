"""The workloads and Shoal's targets."""

from benchmarks.outcomes import Metric
from benchmarks.rollouts import plan

SYSTEMS = ("shoal", "ray")
ON_RAY = {"turn-tokens"}
NEED_A_TOKENIZER = {"turn-messages", "turn-http", "chat-messages", "chat-http"}
TOKENIZER, TOKENIZER_VARIABLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "BENCHMARK_TOKENIZER"
CHAT_LENGTHS = (4, 32, 256)  # turns
WAYS = {"tokens": "in tokens", "messages": "in messages", "http": "over HTTP"}


def _training(tail: str) -> list[Metric]:
    metrics = [Metric(f"{tail}, synchronous: time", "s"), Metric(f"{tail}, synchronous: over the ideal", "%")]
    for run in (f"{tail}, by arrival", f"{tail}, oldest first"):
        metrics.append(Metric(f"{run}: of the synchronous time", "ratio", at_most=round(1 / 2.8, 3)))
        metrics += _asynchronous(run)
    return metrics


def _asynchronous(run: str) -> list[Metric]:
    return [
        Metric(f"{run}: time", "s"),
        Metric(f"{run}: over the ideal", "%", at_most=10),
        Metric(f"{run}: trainers idle", "%", at_most=10),
        Metric(f"{run}: trainers idle after {plan.STALENESS} steps", "%"),
        Metric(f"{run}: long groups in the data", "%"),
        Metric(f"{run}: long groups in training", "%"),
        Metric(f"{run}: the stalest token", "steps", at_most=plan.STALENESS),
    ]


def _turn(way: str) -> list[Metric]:
    rivals = {"ray": 10.0} if f"turn-{way}" in ON_RAY else {}
    return [Metric(f"CPU for a turn {WAYS[way]}", "µs", rivals), Metric(f"All turns {WAYS[way]}", "s")]


def _chat(way: str) -> list[Metric]:
    return [Metric(f"CPU for a turn {WAYS[way]}, in chats of {length}", "µs") for length in CHAT_LENGTHS]


WORKLOADS = {
    **{tail: _training(tail) for tail in plan.TAILS},
    **{f"slow-{tail}": _asynchronous(f"{tail}, oldest first, slow") for tail in plan.TAILS},
    **{f"turn-{way}": _turn(way) for way in WAYS},
    **{f"chat-{way}": _chat(way) for way in WAYS},
}
