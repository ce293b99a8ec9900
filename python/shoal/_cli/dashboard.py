"""`shoal dashboard`."""

import argparse
import contextlib
import socket

from shoal._cli import _common
from shoal._cli._common import BadUsage
from shoal._observe.records.runs import find_run
from shoal._util.words import printable

SUMMARY = "Serve a local web page that shows how a run learns, and where its time goes."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    parser.add_argument(
        "--port", type=_common.port, default=0, metavar="N", help="on 127.0.0.1 (default: a free one)"
    )


def run(arguments: argparse.Namespace) -> None:
    from shoal._apps.dashboard.server import DashboardServer
    from shoal._apps.dashboard.viewer import Viewer

    found = find_run(arguments.run)
    viewer = Viewer(found)
    try:
        server = DashboardServer(viewer, arguments.port)
    except OSError as error:
        raise BadUsage(
            f"could not listen on 127.0.0.1:{arguments.port}: {error.strerror}. "
            "Give another --port, or none for a free one."
        ) from None
    with server, contextlib.suppress(KeyboardInterrupt):
        tunnel = f"ssh -L {server.port}:127.0.0.1:{server.port} {socket.gethostname()}"
        print(printable(f"Run {found.name}: {server.url}"))
        print(printable(f"From another machine, first: {tunnel}"))
        print("Ctrl-C ends the dashboard, and leaves the run alone.", flush=True)
        server.serve_forever(poll_interval=3600)  # only a signal ends it
