"""A recipe's way to the terminal."""

import sys
from typing import TextIO


def say(text: str) -> None:
    print(_harmless(text, sys.stdout), flush=True)  # progress must show through a pipe too


def warn(text: str) -> None:
    print(_harmless(text, sys.stderr), file=sys.stderr, flush=True)


def _harmless(text: str, stream: TextIO) -> str:
    """Prompts, completions and errors may hold a terminal's control codes, or what its encoding lacks."""
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
