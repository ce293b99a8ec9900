"""`shoal metrics`."""

import argparse
import contextlib
import sys
import time

from shoal._cli import _common
from shoal._cli._common import BadUsage
from shoal._observe.records.runs import find_run
from shoal._util.words import printable

SUMMARY = "Print a run's Prometheus metrics, or serve them."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    parser.add_argument(
        "--port", type=_common.port, metavar="N", help="serve them on this port until Ctrl-C; 0 for any"
    )
    parser.add_argument(
        "--bind",
        metavar="ADDRESS",
        help="anyone who can reach this address can read them (default: 127.0.0.1)",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.bind and arguments.port is None:
        raise BadUsage("--bind needs --port")
    try:
        import prometheus_client
    except ImportError:
        raise BadUsage("missing prometheus_client. Run: pip install 'shoal[metrics]'") from None
    from shoal._observe.monitor.metrics import RunCollector

    found = find_run(arguments.run)
    found.status()  # a damaged record is an error now, and not a run that is down
    registry = prometheus_client.CollectorRegistry()
    registry.register(RunCollector(found))
    if arguments.port is None:
        sys.stdout.buffer.write(prometheus_client.generate_latest(registry))
        return
    address = arguments.bind or "127.0.0.1"
    try:
        server, _ = prometheus_client.start_http_server(arguments.port, address, registry)
    except (OSError, UnicodeError) as error:
        raise BadUsage(f"could not listen on {address} port {arguments.port}: {error}") from None
    host = f"[{address}]" if ":" in address else address
    url = f"http://{host}:{server.server_port}/metrics"
    with contextlib.suppress(KeyboardInterrupt):
        print(printable(f"Metrics of run {found.name}: {url}"), flush=True)
        while True:
            time.sleep(3600)
