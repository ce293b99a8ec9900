"""What goes into the engine, and what comes out."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, eq=False)
class Request:
    prompt: list[int]
    copies: int
    limit: int  # of each completion's tokens
    seed: int | None  # None for greedy completions

    def __post_init__(self) -> None:
        if min(len(self.prompt), self.copies, self.limit) < 1:
            raise ValueError(
                "a request needs a prompt, a copy and room for a token, but has "
                f"{len(self.prompt)} tokens, {self.copies} copies and a limit of {self.limit}"
            )


@dataclass(eq=False)
class Completion:
    """One copy's answer, which grows by a token at each step."""

    request: Request
    draws: list[float] | None = field(repr=False)  # a number in [0, 1) for each position
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    @property
    def position(self) -> int:
        """Of its last token, counting the prompt."""
        return len(self.request.prompt) + len(self.tokens) - 1


Group = list[Completion]  # of one request, which start together


def completions_of(request: Request) -> Group:
    if request.seed is None:
        return [Completion(request, None) for _ in range(request.copies)]
    generator = torch.Generator().manual_seed(request.seed)
    draws = torch.rand(request.copies, request.limit, generator=generator)
    return [Completion(request, own) for own in draws.tolist()]
