"""`shoal watch`."""

import argparse
import os
import shutil
import signal

from shoal._cli import _common
from shoal._cli._common import BadUsage

SUMMARY = "Run an ordinary Ray job, unchanged, so that its deaths and hangs can be explained."


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="for `shoal ps`, `doctor` and `stop`")
    _common.add_command(parser)


def run(arguments: argparse.Namespace) -> None:
    """Becomes the command, so that its signals, terminal and exit status are just as without a watch."""
    from shoal._apps.watch import hub_launcher
    from shoal._apps.watch.hub_address import FOLDER_VARIABLE
    from shoal._runtime import PACKAGE

    command = _common.command_of(arguments)
    if shutil.which(command[0]) is None:
        raise BadUsage(f"there is no program {command[0]!r}")
    folder = hub_launcher.start_hub(has_console=True, name=arguments.name, command=command, pid=os.getpid())
    paths = [
        os.path.join(PACKAGE, "_apps", "watch", "startup"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | {FOLDER_VARIABLE: folder, "PYTHONPATH": ":".join(paths)})
    except OSError as error:
        raise BadUsage(f"could not run {command[0]!r}: {error.strerror}") from None
