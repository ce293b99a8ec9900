"""The `shoal` command. A subcommand imports its heavy dependencies only once it runs."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import shoal
from shoal._cli._common import BadUsage
from shoal._observe.records.runs import BadRun
from shoal._util.words import printable
from shoal.recipes import BadInput

# Each is a module here, with a SUMMARY, `register` and `run`.
_COMMANDS = (
    "grpo",
    "offline",
    "ps",
    "status",
    "doctor",
    "logs",
    "dashboard",
    "summary",
    "trace",
    "metrics",
    "attach",
    "resize",
    "stop",
    "env",
    "submit",
    "pod",
    "check",
    "watch",
)

_FAILED = 1
_BAD_USAGE = 2  # as argparse
_INTERRUPTED = 130  # as a shell reports SIGINT


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, since a flag that is added later could make a script's ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shoal", description="Actor meshes for RL post-training.")
    parser.add_argument("--version", action="version", version=f"shoal {shoal.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        command = import_module(f"{__name__}.{name}")
        command.register(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except (BadInput, BadRun, BadUsage) as error:
        print(printable(f"shoal {arguments.command}: {error}"), file=sys.stderr)
        return _BAD_USAGE
    except BrokenPipeError:  # as from `| head`; the exit's own flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except shoal.Error as error:
        # These name the worker and the cause; the driver's own stack would only bury them.
        print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        print(f"shoal {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
