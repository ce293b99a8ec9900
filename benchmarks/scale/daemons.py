"""Simulated hosts: real host daemons, each with its own relay and agent, as threads of one process."""

import json
import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed

from shoal._engines.hosts.daemon import HostDaemon


def serve(name: str, join_config: bytes) -> None:
    with tempfile.TemporaryDirectory(prefix="host-") as folder:
        HostDaemon(name, json.loads(join_config), folder).serve(own_code=False)


def main(*names: str) -> None:
    del os.environ["LD_PRELOAD"]
    join_config = sys.stdin.buffer.readline()
    with ThreadPoolExecutor(len(names)) as threads:
        for daemon in as_completed([threads.submit(serve, name, join_config) for name in names]):
            if error := daemon.exception():
                traceback.print_exception(error)
                os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
