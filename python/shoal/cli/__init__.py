"""The `shoal` command. A subcommand imports its heavy dependencies only once it runs."""

import argparse
import sys
import traceback
from collections.abc import Sequence

import shoal
from shoal.cli import grpo
from shoal.recipes import BadInput

_FAILED = 1
_BAD_USAGE = 2  # as argparse
_INTERRUPTED = 130  # as a shell reports SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shoal", description="Actor meshes for RL post-training.")
    parser.add_argument("--version", action="version", version=f"shoal {shoal.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    grpo.register(commands.add_parser("grpo", help=grpo.SUMMARY, description=grpo.SUMMARY))
    arguments = parser.parse_args(argv)

    try:
        arguments.run(arguments)
    except BadInput as error:
        print(f"shoal {arguments.command}: {error}", file=sys.stderr)
        return _BAD_USAGE
    except shoal.Error as error:
        # These name the worker and the cause; the driver's own stack would only bury them.
        print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        print(f"shoal {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
