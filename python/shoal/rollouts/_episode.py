"""What an episode leaves for the trainer."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from shoal.rollouts._samplers.sampler import Completion

Message: TypeAlias = dict[str, Any]
Ending: TypeAlias = Literal["stop", "length", "overflow", "turns", "timeout", "error"]

UNSAMPLED = -1  # the version of a token that the policy was given


@dataclass(slots=True)
class Trace:
    """Tokens in the order in which the model saw them: one row for a trainer. Its lists have one length."""

    tokens: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # whether each was sampled here, and so has a loss
    log_probs: list[float] = field(default_factory=list)  # 0 where it was not
    versions: list[int] = field(default_factory=list)  # of the weights that sampled it, or else -1

    def leads_to(self, prompt: list[int]) -> bool:
        return prompt[: len(self.tokens)] == self.tokens

    def extend(self, prompt: list[int], completion: Completion) -> None:
        """By a turn whose prompt it leads to."""
        given = len(prompt) - len(self.tokens)
        self.tokens += prompt[len(self.tokens) :] + completion.tokens
        self.mask += [False] * given + [True] * len(completion.tokens)
        self.log_probs += [0.0] * given + completion.log_probs
        self.versions += [UNSAMPLED] * given + completion.versions


@dataclass(slots=True)
class Episode:
    """Each sampled token is in exactly one of its traces. There are several if its history was rewritten."""

    traces: list[Trace] = field(default_factory=list)
    reward: float | None = None
    ending: Ending = "stop"
    error: str | None = None  # what its function raised
    messages: list[Message] = field(default_factory=list)  # the latest chat, up to the policy's last reply
    counts: Counter[str] = field(default_factory=Counter)  # of mishaps, such as "malformed_calls"
    turns: int = 0
    seconds: float = 0.0
    sampling_seconds: float = 0.0  # of those, in waiting for the policy

    @property
    def length(self) -> int:
        """Its sampled tokens."""
        return sum(sum(trace.mask) for trace in self.traces)

    @property
    def versions(self) -> list[int]:
        """Of the weights that took part in it, in rising order."""
        return sorted({version for trace in self.traces for version in trace.versions} - {UNSAMPLED})
