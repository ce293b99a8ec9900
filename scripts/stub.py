"""Writes python/shoal/_core.pyi from the installed core's bindings, or with --check compares the two."""

import argparse
import difflib
import re
import subprocess
import sys
from pathlib import Path

from nanobind.stubgen import StubGen

from shoal import _core

STUB = Path(__file__).parents[1] / "python/shoal/_core.pyi"

HEAD = '''
"""The native core. scripts/stub.py writes this file from src/bindings: do not edit it."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict
'''

# Names for the tuples that cross to the core. One that a signature spells out exactly takes its place there.
ALIASES = '''
Runs: TypeAlias = list[tuple[int, int, int]]  # piece, start, count
Share: TypeAlias = tuple[Runs, int]  # one group's rows, and how many of the last are padding
Array: TypeAlias = tuple[int, int, Sequence[int], Sequence[int]]  # address, element size, shape, byte strides
# With no runs, the one array whole.
Gather: TypeAlias = tuple[Sequence[Array], Sequence[tuple[int, int, int]] | None]
Outcome: TypeAlias = tuple[Any, BaseException | None]  # a method's value, or its error

Command: TypeAlias = tuple[Sequence[bytes], Sequence[bytes], bytes]  # arguments, environment, directory
Preparation: TypeAlias = tuple[Command, str]  # with what it is doing
# The worker's command; its interpreter, and what builds that if it is missing; its fork server; and its host.
Launch: TypeAlias = tuple[Command, bytes, Preparation | None, Preparation | None, int, bool]

Detached: TypeAlias = tuple[int, bytes, bool]  # a descriptor, its key, and whether this end called

Sizes: TypeAlias = tuple[int, ...]
Kind: TypeAlias = tuple[str, int, Sizes, tuple[tuple[Sizes, Sizes], ...]]  # dtype, its size, shape, boxes
Table: TypeAlias = tuple[list[str], list[int], list[int]]  # names, kinds, ties
Holding: TypeAlias = tuple[str, int, Sequence[Kind]]  # label, table, kinds
# Tensor; the source's shard and the offset in it; the same for the target; extent, dtype and bytes.
Segment: TypeAlias = tuple[int, int, list[int], int, list[int], list[int], str, int]
Connection: TypeAlias = tuple[str, float]  # the peer's address, and `lost_after`
# Label, the way to it, a receiver's layout, its host; whether its lane is external, forwarded, and passed on.
Peer: TypeAlias = tuple[str, EndMemory | Connection, int, int, bool, bool, bool]

class Settings(TypedDict):
    """The same on every host of a run."""

    memory_limit: int
    grace_ns: int
    stall_ns: int
    stall_reporter: Command
    fold_output: bool
'''


def ruff(text: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(STUB)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def generate() -> str:
    # With no values, since the signals' numbers depend on the C library.
    generator = StubGen(_core, max_expr_length=0)
    generator.put(_core)
    # stubgen puts a blank line after every member, and ruff puts back those that belong.
    body = generator.get().replace("\n\n    ", "\n    ")
    for name, spelling in re.findall(r"^(\w+): TypeAlias = (tuple\[.*?)(?:  #.*)?$", ALIASES, re.MULTILINE):
        body = body.replace(spelling, name)
    text = "\n".join([HEAD, body, ALIASES])
    return ruff(ruff(text, "check", "--fix-only"), "format")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checks = parser.parse_args().check
    text = generate()
    if not checks:
        STUB.write_text(text)
    elif changes := list(difflib.unified_diff(STUB.read_text().splitlines(True), text.splitlines(True))):
        sys.exit("".join(changes) + f"{STUB.name} does not match the bindings. Run scripts/stub.py.")


if __name__ == "__main__":
    main()
