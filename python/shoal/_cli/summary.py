"""`shoal summary`."""

import argparse
import dataclasses

from shoal._cli import _common
from shoal._observe.monitor import serving, summary
from shoal._observe.records import accounts
from shoal._observe.records.runs import find_run

SUMMARY = "Show where a run's time went, by role and method."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    parser.add_argument("--all", action="store_true", help="show every method, however little time it took")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    state = found.status()
    if not arguments.json:
        print(summary.text_of(found, state, full=arguments.all))
        return
    roles = [dataclasses.asdict(role) for role in accounts.roles_of(found, state)]
    methods = [dataclasses.asdict(method) for method in accounts.methods_of(found, state)]
    times = {"run": found.id, "seconds": found.age(state), "roles": roles, "methods": methods}
    _common.print_json(times | serving.as_json(state))
