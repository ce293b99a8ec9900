"""What comes of a tool call, as the model is shown it."""

import traceback
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

_LONGEST_ERROR = 500  # characters
_CHARACTERS_IN_A_TOKEN = 16  # so many that a text which is cut would not have fitted
_OURS = str(Path(__file__).parent)


class Failure(NamedTuple):
    """Of the user's code. It holds only text, since other workers cannot import that code's classes."""

    message: str  # for the model, so the same in every run
    cause: str  # for the user
    kind: Literal["errors", "timeouts", "crashes"] = "errors"

    @classmethod
    def of(cls, error: BaseException) -> Self:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
        # A line of a library says less than the one that called it.
        own = [frame for frame in theirs if "-packages/" not in frame.filename] or theirs
        where = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
        message, name = str(error)[:_LONGEST_ERROR], type(error).__name__
        return cls(message, f"{name}: {message}{where}")

    @classmethod
    def saying(cls, message: str) -> Self:
        return cls(message[:_LONGEST_ERROR], message[:_LONGEST_ERROR])

    @classmethod
    def unknown(cls, name: str) -> Self:
        return cls.saying(f"Tool {name} not found.")

    @classmethod
    def timeout(cls, seconds: float, cause: object) -> Self:
        advice = "If it is only slow, raise --tool-timeout"
        return cls(f"The call timed out after {seconds:g} s.", f"{cause}\n{advice}", "timeouts")

    @classmethod
    def crash(cls, cause: object) -> Self:
        return cls("The tool crashed.", str(cause), "crashes")


class Text(NamedTuple):
    content: str
    is_cut: bool = False

    @classmethod
    def of(cls, value: Any, max_new_tokens: int) -> Self:
        """As in TRL, a list of content blocks stands for their text."""
        is_blocks = isinstance(value, list) and all(isinstance(one, dict) and "type" in one for one in value)
        if is_blocks and any(one["type"] == "image" for one in value):
            raise ValueError("The result has an image, and the model gets only text.")
        if is_blocks and value and all(isinstance(one.get("text"), str) for one in value):
            value = "".join(one["text"] for one in value)
        text, longest = str(value), max_new_tokens * _CHARACTERS_IN_A_TOKEN
        if len(text) > longest:
            return cls(f"{text[:longest]} [{len(text) - longest} more characters]", is_cut=True)
        return cls(text)
