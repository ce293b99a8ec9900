"""A row of the task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
Schema: TypeAlias = dict[str, Any]  # of a tool
Prompt: TypeAlias = str | list[Message]

NO_PROMPT: list[Message] = [{"role": "user", "content": ""}]  # where an environment or an agent makes it


@dataclass(frozen=True)
class Problem:
    prompt: Prompt  # with its context and choices
    answer: Any  # text, or a list of accepted texts; None where no reward needs one
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt's, for the user's reward
    place: str = field(default="", compare=False)
    system: str | None = None
    tools: list[Schema] | None = None
    choice: tuple[str, ...] = ()  # the letters and texts of the choices that `answer` means
    tokens: Sequence[int] = field(default=(), compare=False)  # as the model reads it, once that is known
    messages: list[Message] = field(default_factory=list, compare=False)  # that begin an episode with tools
    row: dict[str, Any] = field(
        default_factory=dict, compare=False
    )  # all of it, for an environment or an agent

    def opening(self, observation: str = "") -> list[Message]:
        """As in TRL, what an environment first says joins the last message, with nothing between them."""
        *earlier, last = self.messages
        return [*earlier, last | {"content": last["content"] + observation}]

    @property
    def accepted(self) -> list[str]:
        """What earns a built-in reward."""
        return list(self.choice or ([self.answer] if isinstance(self.answer, str) else self.answer))
