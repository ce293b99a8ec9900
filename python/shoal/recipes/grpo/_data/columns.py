"""Finds the parts of a problem among a row's columns, by their usual names."""

import itertools
from dataclasses import dataclass
from typing import Any, TypeGuard

from shoal.recipes import BadInput
from shoal.recipes._tables import Row, is_missing, plain
from shoal.recipes.grpo._data.cells import squeezed, structure, without_nulls
from shoal.recipes.grpo._data.choices import LETTERS, Choices
from shoal.recipes.grpo._data.column_names import Columns, left_columns, loose
from shoal.recipes.grpo._data.messages import are_messages, looks_rendered, read_prompt
from shoal.recipes.grpo._data.problem import NO_PROMPT, Prompt
from shoal.recipes.grpo._options import Options

# As TRL, verl, OpenRLHF and well-known data sets name them. The first found counts; a dot leads inside.
_CONVERSATIONS = "messages", "conversations", "conversation"  # whose last turn may be the reply
_PROMPTS = "prompt", "question", "input", "problem", "context_messages", *_CONVERSATIONS, "query"
ANSWERS = (
    *("answer", "reward_model.ground_truth", "ground_truth", "label", "final_answer", "expected_answer"),
    *("solution", "answers", "golden_answers", "correct_answer", "answerkey", "answer_idx", "gold"),
    *("reference", "output", "response", "completion"),
)
_SYSTEMS = "system", "system_prompt"
_CONTEXTS = "context", "passage"
_CHOICES = "choices", "options"
_CHOICE_PREFIXES = "option_", "choice_"  # of a column for each letter or number
_IMAGES = "images", "image"


@dataclass
class Parts:
    row: Row
    taken: dict[str, str]  # the columns that were used, and for what
    prompt_column: str = ""
    prompt: Prompt = ""
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    choices: Choices | None = None
    answer_column: str = ""
    answer: Any = None  # as the file has it


def prompt_names(options: Options) -> tuple[str, ...]:
    return (plain(options.prompt_key),) if options.prompt_key else (*_PROMPTS, "instruction")


def find_parts(row: Row, options: Options) -> Parts:
    return _ColumnFinder(row, options).find()


class _ColumnFinder:
    def __init__(self, row: Row, options: Options) -> None:
        self.parts, self._options = Parts(row, {}), options
        keys = filter(None, (options.prompt_key, options.answer_key))
        left = left_columns(options) - {loose(key).partition(".")[0] for key in keys}
        self._columns = Columns(row.columns, left)

    def find(self) -> Parts:
        if self._options.plays_rows and not (self._options.prompt_key or self._has_prompt()):
            self.parts.prompt = NO_PROMPT
            self._take_answer(None)
            self._take_system()
            return self.parts
        reply = self._take_prompt()
        self._take_answer(reply)
        self._take_context()
        self._take_choices()
        self._take_system()
        self._take_tools()
        self._refuse_images()
        return self.parts

    def _has_prompt(self) -> bool:
        """A column of a usual name may hold something else, for the environment or the agent to read."""
        value = (self._columns.find(*prompt_names(self._options)) or ("", None))[1]
        return _is_text(value) or are_messages(value) or bool(self._only_messages())

    def _take_prompt(self) -> str | None:
        """Returns the reply that a conversation ends in, which the model must not be shown."""
        parts, key = self.parts, self._options.prompt_key
        usual = prompt_names(self._options)
        others = () if key or any(map(self._columns.spellings, usual)) else self._only_messages()
        name, value = self._require(key, (*usual, *others), "--prompt-key")
        parts.prompt_column, parts.taken[name] = name, "prompt"
        if plain(name) == "input" and not key and (instruction := self._text("instruction")):
            parts.taken[instruction[0]] = "instruction"  # Alpaca's form, in which the input may be empty
            detail = self._text("input")
            value = f"{instruction[1]}\n\n{detail[1]}" if detail else instruction[1]
        prompt = parts.prompt = read_prompt(value)
        is_whole = not key and (plain(name) in _CONVERSATIONS or name in others)
        if is_whole and isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            parts.taken[name] = "prompt, without the last reply"
            return str(prompt.pop()["content"])
        return None

    def _only_messages(self) -> tuple[str, ...]:
        """The column that holds messages, if just one does."""
        names = tuple(name for name in self._columns if are_messages(self.parts.row.columns[name]))
        return names if len(names) == 1 else ()

    def _take_answer(self, reply: str | None) -> None:
        key = self._options.answer_key
        if not (key or self._options.built_in_rewards):
            return
        if reply is not None and not key and not self._columns.find(*ANSWERS, flag="--answer-key"):
            self.parts.taken[self.parts.prompt_column] = "prompt, and the last reply as the answer"
            self.parts.answer = reply
            return
        advice = "--answer-key" if key else "--answer-key, or give --reward a function that needs none"
        name, self.parts.answer = self._require(key, ANSWERS, advice)
        self.parts.answer_column, self.parts.taken[name] = name, "answer"

    def _take_context(self) -> None:
        prompt = self.parts.prompt
        if not isinstance(prompt, str) or looks_rendered(prompt):  # it is finished
            return
        name, context = self._text(*_CONTEXTS) or ("", "")
        if self.parts.row.delimiter:
            context = _paragraphs(structure(context)) or context
        if squeezed(context) not in squeezed(prompt):
            self.parts.prompt, self.parts.taken[name] = f"{context}\n\n{prompt}", "context"

    def _take_choices(self) -> None:
        prompt = self.parts.prompt
        names, value = self._choices()
        question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        choices = Choices.read(value)
        if choices and choices.are_listed_in(question):
            listing = ""
        elif looks_rendered(question) or not (isinstance(prompt, str) or prompt[-1]["role"] == "user"):
            return
        elif choices and not choices.are_listed_in(question, in_any_order=True):
            listing = f"\n\n{choices}"
        elif not choices and _is_text(value) and squeezed(value) not in squeezed(question):
            listing = f"\n\n{value}"  # in a form of the file's own
        else:
            return
        self.parts.choices = choices
        self.parts.taken |= dict.fromkeys(names, "choices")
        if isinstance(prompt, str):
            self.parts.prompt = prompt + listing
        else:
            prompt[-1]["content"] += listing

    def _choices(self) -> tuple[list[str], Any]:
        if found := self._columns.find(*_CHOICES):
            return [found[0]], found[1]
        for prefix, labels in itertools.product(_CHOICE_PREFIXES, (LETTERS, "0123456789", "123456789")):
            names, texts = self._series(prefix, labels)
            if names:
                return names, texts
        # Bare letters could as well be the terms of a sum.
        names, texts = self._series("", LETTERS)
        if names and (names[:3] == ["A", "B", "C"] or self._answer_is_a_letter_of(texts)):
            return names, texts
        return [], None

    def _series(self, prefix: str, labels: str) -> tuple[list[str], list[Any]]:
        """The names and the values of the columns that have each label in turn."""
        spellings = (self._columns.spellings(prefix + label) for label in labels)
        names = [min(one) for one in itertools.takewhile(bool, spellings)]  # `A` before `a`
        return names, [self.parts.row.columns[name] for name in names]

    def _answer_is_a_letter_of(self, texts: list[Any]) -> bool:
        answer = self.parts.answer or (self._columns.find(*ANSWERS) or ("", ""))[1]
        choices = Choices.read(texts)
        return choices is not None and choices.by_label(str(answer)) is not None

    def _take_system(self) -> None:
        if not (system := self._text(*_SYSTEMS)):
            return
        (name, text), prompt = system, self.parts.prompt
        if isinstance(prompt, str) or prompt[0]["role"] != "system":
            self.parts.system, self.parts.taken[name] = text, "system message"
        elif squeezed(text) not in squeezed(prompt[0]["content"]):
            raise BadInput(f"the prompt has another system message than {name!r}. Add --leave-column {name}")

    def _take_tools(self) -> None:
        name, value = self._columns.find("tools") or ("", None)
        tools = structure(value)
        if isinstance(tools, str) and tools.lstrip().startswith(("[{", "{")):
            raise BadInput(f"{name!r} is neither JSON nor Python. Mend it, or add --leave-column {name}")
        tools = list(map(structure, tools if isinstance(tools, list) else [tools]))
        if tools and all(isinstance(tool, dict) for tool in tools):
            is_parquet = str(self._options.data).casefold().endswith(".parquet")
            self.parts.tools = without_nulls(tools) if is_parquet else tools
            self.parts.taken[name] = "tools"

    def _refuse_images(self) -> None:
        name, images = self._columns.find(*_IMAGES) or ("", None)
        if images and "<image>" in str(self.parts.prompt):
            raise BadInput(
                f"the prompt shows an image, and models get only text. To drop it, add --leave-column {name}"
            )

    def _text(self, *keys: str) -> tuple[str, str] | None:
        """A column that holds text, or paragraphs of it."""
        name, value = self._columns.find(*keys) or ("", None)
        is_number = isinstance(value, int) and not isinstance(value, bool)
        value = str(value) if is_number else _paragraphs(value) or value
        return (name, value) if _is_text(value) else None

    def _require(self, key: str | None, usual: tuple[str, ...], flag: str) -> tuple[str, Any]:
        """The column that the user names, or else the first of the usual ones."""
        if found := self._columns.named(key) if key else self._columns.find(*usual, flag=flag):
            return found
        names = ", ".join(map(repr, self.parts.row.columns)) or "none"
        raise BadInput(f"no {key or usual[0]!r} column (found {names}). Name it with {flag}")


def _paragraphs(value: object) -> str:
    """Joined, or empty for anything but a list of texts."""
    return (
        "\n\n".join(value) if isinstance(value, list) and all(isinstance(one, str) for one in value) else ""
    )


def _is_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip()) and not is_missing(value)
