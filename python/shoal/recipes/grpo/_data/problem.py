"""A row of the task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
Prompt: TypeAlias = str | list[Message]


@dataclass(frozen=True)
class Problem:
    prompt: Prompt  # with its context and choices
    answer: Any  # text, or a list of accepted texts; None where no reward needs one
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt's, for the user's reward
    place: str = field(default="", compare=False)
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    choice: tuple[str, ...] = ()  # the letters and texts of the choices that `answer` means
    tokens: Sequence[int] = field(default=(), compare=False)  # as the model reads it, once that is known

    @property
    def accepted(self) -> list[str]:
        """What earns a built-in reward."""
        return list(self.choice or ([self.answer] if isinstance(self.answer, str) else self.answer))
