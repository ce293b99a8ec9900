"""Finds the places in which a text may state its answer."""

import re
from dataclasses import dataclass

_MARKER = "####"  # GSM8K's: the result follows it
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]")  # an escaped one is matched, so as to be passed over
_LABEL = re.compile(r"(?i)\b(?:answer|option|choice)[*_ ]*(?:is\b:?|[:\uff1a])[*_\s]*")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_LAST_FORMULA = re.compile(r"(?:\$|\\\()(?P<formula>(?:(?!\\\()[^$])+)(?:\$+|\\\))\.?$")
_PREDICATE = re.compile(r".*\b(?:is|are|was|were):? (.+)")
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")


@dataclass(frozen=True)
class Statements:
    """Each is empty if the text has none, or if it was truncated and that one could be unfinished."""

    text: str  # without its reasoning and tags
    is_truncated: bool
    boxed: str = ""  # if there is a box, nothing else counts
    marked: str = ""  # the line after the last `####`, which may be a Markdown heading
    labelled: str = ""  # the line after the last "Answer:" or "the answer is"
    last_line: str = ""
    set_off: str = ""  # the last line's only bold part, or the formula that it ends in
    is_declared: bool = False  # `labelled` follows a colon or ends the text, so it is no passing guess
    # Only if nothing is marked or labelled:
    predicate: str = ""  # what follows the last line's last "is"
    bold: str = ""  # the whole text's only bold part

    @property
    def candidates(self) -> list[str]:
        parts = self.marked, self.labelled, self.last_line, self.set_off, self.predicate, self.bold
        return [self.boxed] if self.boxed else [*filter(None, parts), self.text]


def statements_of(text: str, *, truncated: bool) -> Statements:
    text = _SPECIAL_TOKEN.sub("\n", text)
    text = (text.rpartition("</think>")[2].strip() or text).strip()
    before, closing, _ = text.rpartition("</answer>")
    if closing:  # what the tags hold is finished, whatever follows
        text, truncated = before.rpartition("<answer>")[2].strip(), False
    if boxed := _last_box(text):
        return Statements(text, truncated, boxed)
    marked = _first_line(final_answer(text)) if _MARKER in text else ""
    if truncated:
        return Statements(text, truncated, marked=marked)
    labels = list(_LABEL.finditer(text))
    after_label = text[labels[-1].end() :] if labels else ""
    last_line = text.rpartition("\n")[2].strip()
    formula, predicate = _LAST_FORMULA.search(last_line), _PREDICATE.fullmatch(last_line)
    return Statements(
        text,
        truncated,
        marked=marked,
        labelled=_first_line(after_label),
        last_line=last_line,
        set_off=_only_bold(last_line) or (formula["formula"] if formula else ""),
        predicate=predicate[1] if predicate and not (labels or marked) else "",
        bold="" if labels or marked else _only_bold(text),
        is_declared=bool(labels) and (":" in labels[-1][0] or "\n" not in after_label),
    )


def final_answer(solution: str) -> str:
    """What follows the last `####`; all of it if it has none."""
    return solution.rpartition(_MARKER)[2].strip()


def _only_bold(text: str) -> str:
    parts = _BOLD.findall(text)
    return str(parts[0]) if len(parts) == 1 else ""


def _first_line(text: str) -> str:
    return text.partition("\n")[0].strip()


def _last_box(text: str) -> str:
    """What the last box that is closed, and not empty, holds."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
        end = box.start()
    return ""
