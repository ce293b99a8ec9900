"""`shoal resize`."""

import argparse
import json
import select
import socket
from typing import Any

from shoal._cli import _common
from shoal._errors import Error
from shoal._observe.records.run_folder import POOLS_SOCKET, connect
from shoal._observe.records.runs import BadRun, Run, find_run
from shoal._util.words import counted, printable

SUMMARY = "Add members to a pool of a running run, or remove some, and wait until that is done."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    parser.add_argument("pool", metavar="POOL", help="its name, as `shoal status` lists it")
    parser.add_argument("size", metavar="SIZE", type=_size, help="how many members it is to have")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found, pool = find_run(arguments.run), arguments.pool
    if not found.is_running:
        if found.status().condition == "elsewhere":
            raise BadRun(f"run {found.id} is on {found.host}; resize it from there")
        raise BadRun(f"run {found.id} has ended")
    answer = _ask(found, {"pool": pool, "size": arguments.size})
    if "bad_usage" in answer:
        raise _common.BadUsage(answer["bad_usage"])
    if "refusal" in answer:
        raise Error(printable(f"pool '{pool}' was not resized to {arguments.size}. {answer['refusal']}"))
    if arguments.json:
        _common.print_json({"run": found.id, "pool": pool, **answer})
    else:
        print(printable(f"Pool '{pool}' has {counted(answer['size'], 'member')}; it had {answer['before']}."))


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _ask(found: Run, request: dict[str, Any]) -> dict[str, Any]:
    try:
        driver = connect(found.folder, POOLS_SOCKET)
    except OSError:
        raise BadRun(f"run {found.id} has no pool") from None
    with driver, driver.makefile("rb") as lines:
        try:
            driver.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
            while found.is_running:  # a fork of the driver can keep the socket open after its end
                if select.select([driver], [], [], 1)[0]:
                    return dict(json.loads(lines.readline()))
        except (OSError, ValueError):
            pass
    raise Error(f"run {found.id} ended before the resize was done")
