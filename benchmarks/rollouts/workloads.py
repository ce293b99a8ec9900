"""The workloads and Shoal's targets."""

from benchmarks.outcomes import Metric
from benchmarks.rollouts import plan

SYSTEMS = ("shoal", "ray")
ON_RAY = {"turn-tokens"}
NEED_A_TOKENIZER = {"turn-messages", "turn-http", "chat-messages", "chat-http"}
TOKENIZER, TOKENIZER_VARIABLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "BENCHMARK_TOKENIZER"
CHAT_LENGTHS = (4, 64, 512)  # turns
WAYS = {"tokens": "in tokens", "messages": "in messages", "http": "over HTTP"}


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


def _turn(way: str) -> list[Metric]:
    rivals = {"ray": 10.0} if f"turn-{way}" in ON_RAY else {}
    return [Metric(f"CPU for a turn {WAYS[way]}", "µs", rivals), Metric(f"All turns {WAYS[way]}", "s")]


def _chat(way: str) -> list[Metric]:
    return [Metric(f"CPU for a turn {WAYS[way]}, in chats of {length}", "µs") for length in CHAT_LENGTHS]


WORKLOADS = {
    **{tail: _training(tail) for tail in plan.TAILS},
    **{f"turn-{way}": _turn(way) for way in WAYS},
    **{f"chat-{way}": _chat(way) for way in WAYS},
}
