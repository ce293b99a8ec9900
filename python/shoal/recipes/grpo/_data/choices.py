"""Multiple choice: lists the choices under a question, and finds the one that an answer means."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from shoal.recipes import BadInput
from shoal.recipes.grpo._data.cells import squeezed, structure

LETTERS = string.ascii_uppercase
_LABEL = r"(?<!\w)\(?{}\s?[.):]\s*"


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]  # the file's own, by which an answer may name them
    positions: list[int]  # in the file, where an empty choice counts too

    @classmethod
    def read(cls, value: Any) -> Self | None:
        """From a list, an object by label, or ARC's `label` and `text`. None for anything else."""
        value = structure(value)
        if isinstance(value, list) and all(isinstance(one, dict) for one in value):
            value = {
                one.get("label", one.get("key", one.get("id", letter))): one.get("text", one.get("value"))
                for letter, one in zip(itertools.cycle(LETTERS), value, strict=False)
            }
        elif isinstance(value, dict) and isinstance(texts := value.get("text"), list):
            value = dict(zip(value.get("label") or LETTERS, texts, strict=False))
        if not isinstance(value, list | dict) or len(value) > len(LETTERS):
            return None
        pairs = list(value.items() if isinstance(value, dict) else zip(LETTERS, value, strict=False))
        # Rows with fewer choices have empty ones.
        positions = [at for at, (_, text) in enumerate(pairs) if text not in (None, "")]
        given = {str(pairs[at][0]): pairs[at][1] for at in positions}
        if len(given) < 2 or not all(isinstance(text, str | int | float) for text in given.values()):
            return None
        texts = [str(text).strip() for text in given.values()]
        labelled = [
            re.match(_LABEL.format(one), text, re.I) for one, text in zip(LETTERS, texts, strict=False)
        ]
        if all(labelled):
            texts = [label.string[label.end() :] for label in labelled if label]
        return cls(texts, list(given), positions)

    @property
    def letters(self) -> list[str]:
        """Under which the model sees them. A reward function may compare with the file's, so those stay."""
        are_letters = all(re.fullmatch("[A-Za-z]", label) for label in self.labels)
        return [label.upper() for label in self.labels] if are_letters else list(LETTERS[: len(self.texts)])

    def __str__(self) -> str:
        return "\n".join(
            f"{letter}. {text}" for letter, text in sorted(zip(self.letters, self.texts, strict=True))
        )

    def are_listed_in(self, question: str, *, in_any_order: bool = False) -> bool:
        question, letters = squeezed(question), "".join(self.letters).lower()
        return all(
            re.search(_LABEL.format(f"[{letters}]" if in_any_order else letter) + re.escape(text), question)
            for letter, text in zip(letters, map(squeezed, self.texts), strict=True)
        )

    def by_label(self, answer: str) -> int | None:
        """`B`, `(b)` or `B. Paris`."""
        for index, (label, text) in enumerate(zip(self.labels, self.texts, strict=True)):
            pattern = rf"\(?{re.escape(squeezed(label))}(\)?\.?|\s?[.):]\s*{re.escape(squeezed(text))})"
            if re.fullmatch(pattern, squeezed(answer)):
                return index
        return None

    def by_text(self, answer: str) -> int | None:
        texts = list(map(squeezed, self.texts))
        if answer in self.texts:  # they may differ only in case
            return self.texts.index(answer)
        return texts.index(squeezed(answer)) if squeezed(answer) in texts else None

    def by_index(self, answer: str, first: int) -> int | None:
        indices, answer = [str(first + position) for position in self.positions], _whole(answer)
        return indices.index(answer) if answer in indices else None


def _whole(number: str) -> str:
    return number.removesuffix(".0")  # as pandas writes a column that has a gap


_READINGS: dict[str, Callable[[Choices, str], int | None]] = {
    "a label": Choices.by_label,
    "a choice's text": Choices.by_text,
    "a position from 0": lambda choices, answer: choices.by_index(answer, 0),
    "a position from 1": lambda choices, answer: choices.by_index(answer, 1),
}


class AnswerKey:
    """Reads a file's answers in the way that fits most of them, since a 2 alone may mean three choices."""

    def __init__(self, rows: Iterable[tuple[Choices, str]]) -> None:
        fits = Counter(name for row in rows for name, read in _READINGS.items() if read(*row) is not None)
        self._readings = [name for name in _READINGS if fits[name] == max(fits.values(), default=0)]

    def meaning(self, choices: Choices, answer: str) -> tuple[str, ...]:
        """The letter of the choice, and its text unless that could pass for a letter."""
        readings = self._readings
        if not _whole(answer).isdigit():  # an `A` too may be a label or a text, as among vitamins
            readings = sorted(list(_READINGS)[:2], key=lambda name: name not in self._readings)
        found = {name: at for name in readings if (at := _READINGS[name](choices, answer)) is not None}
        if not found:
            raise BadInput(f"the answer {answer[:40]!r} is none of the choices")
        if len(set(found.values())) > 1 and "a label" not in found:
            raise BadInput(f"the answer {answer!r} may be {' or '.join(found)}. Write the choice's letter")
        index = next(iter(found.values()))
        letter, text = choices.letters[index], choices.texts[index]
        return (letter,) if re.fullmatch(r"\W*[A-Za-z]\W*", text) else (letter, text)
