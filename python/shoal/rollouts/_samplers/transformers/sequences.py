"""A request while the engine has it."""

from dataclasses import dataclass, field

import torch

from shoal.rollouts._samplers.sampler import Request


@dataclass(eq=False)
class Sequence:
    """It grows by a token at each step."""

    request: Request
    cohort: str | None = None
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    draws: list[float] | None = field(init=False, repr=False)  # a number in [0, 1) for each position

    def __post_init__(self) -> None:
        self.draws = None
        if (asked := self.request).seed is not None:
            # Stored runs resume with these numbers. A row does not depend on how many follow it.
            generator = torch.Generator().manual_seed(asked.seed % 2**64)
            self.draws = torch.rand(asked.copy + 1, asked.max_tokens, generator=generator)[-1].tolist()

    @property
    def position(self) -> int:
        """Of its last token, counting the prompt."""
        return len(self.request.prompt) + len(self.tokens) - 1


Group = list[Sequence]  # with one prompt and one cohort, which start together
