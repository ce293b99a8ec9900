"""A recipe's way to the terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_bars: list[Any] = []  # that are on the terminal now


def say(text: str) -> None:
    _write(text, sys.stdout)


def warn(text: str) -> None:
    _write(text, sys.stderr)


@contextlib.contextmanager
def progress_bar(done: int, steps: int) -> Iterator[Any]:
    """tqdm's, below what is said meanwhile. It shows only on a terminal."""
    from tqdm import tqdm

    form = "{percentage:3.0f}% |{bar}| step {n}/{total}, {remaining} left"
    with tqdm(
        initial=done,
        total=steps,
        bar_format=form,
        file=sys.stdout,
        disable=None,
        leave=False,
        dynamic_ncols=True,
        miniters=1,
    ) as bar:
        _bars.append(bar)
        try:
            yield bar
        finally:
            _bars.pop()


def _write(text: str, stream: TextIO) -> None:
    with _bars[-1].external_write_mode(file=stream) if _bars else contextlib.nullcontext():
        print(_harmless(text, stream), file=stream, flush=True)  # progress must show through a pipe too


def _harmless(text: str, stream: TextIO) -> str:
    """Prompts, completions and errors may hold a terminal's control codes, or what its encoding lacks."""
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
