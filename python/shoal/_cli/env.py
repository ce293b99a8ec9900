"""`shoal env`."""

import argparse
import math
import time
from typing import Any

from shoal._cli import _common
from shoal._cli._common import BadUsage
from shoal._util.words import printable, table, time_span
from shoal._venvs.store import environments_folder, interpreter_in

SUMMARY = "Build, list and prune the Python environments that workers run in."

_DAY = 86400
_LONGEST_CONTENTS = 100


def register(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, action: object, summary: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=action)
        return added

    build = add("build", _build, "Build an environment ahead of time, and print its interpreter.")
    build.add_argument("packages", nargs="*", metavar="PACKAGE", help="a requirement, or a wheel's path")
    build.add_argument("--project", metavar="DIR", help="a folder with a pyproject.toml")
    build.add_argument(
        "--extra", action="append", default=[], metavar="X", help="an extra of the project; may be repeated"
    )
    build.add_argument("--python", metavar="V", help="a version such as 3.12 (default: this interpreter)")

    _common.add_json(add("list", _list, "List this host's environments."))

    prune = add("prune", _prune, "Remove idle environments, and the remains of killed builds.")
    which = prune.add_mutually_exclusive_group()
    which.add_argument(
        "--days", type=float, default=30, metavar="N", help="those unused for N days (default: %(default)s)"
    )
    which.add_argument("--all", action="store_true", help="all that are not in use")


def run(arguments: argparse.Namespace) -> None:
    try:
        arguments.action(environments_folder(), arguments)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadUsage(str(error)) from error


def _build(folder: str, arguments: argparse.Namespace) -> None:
    from shoal._venvs import build, spec, use, uv

    try:
        environment = spec.Environment(
            arguments.packages, project=arguments.project, extras=arguments.extra, python=arguments.python
        )
    except ValueError as error:
        raise BadUsage(str(error)) from error
    try:
        interpreter = build.build(folder, environment._specification())
    except uv.BuildFailed as error:
        raise SystemExit("\n".join(map(printable, str(error).splitlines()))) from error
    use.hold(interpreter.removesuffix("/bin/python"))  # asking for it again counts as a use
    print(interpreter)


def _list(folder: str, arguments: argparse.Namespace) -> None:
    from shoal._venvs import maintenance

    records = [
        {
            "key": stored.key,
            "interpreter": interpreter_in(stored.prefix),
            "python": stored.python,
            **{name: stored.specification.get(name) for name in ("packages", "project", "extras")},
            "used": stored.used,
            "in_use": stored.in_use,
        }
        for stored in maintenance.all_stored(folder)
    ]
    if arguments.json:
        _common.print_json(records)
    elif records:
        print(table([("KEY", "PYTHON", "USED", "CONTENTS"), *map(_row_of, records)]))
    else:
        print("No environments.")


def _row_of(record: dict[str, Any]) -> tuple[str, ...]:
    extras = f"[{','.join(record['extras'])}]" if record["extras"] else ""
    contents = [record["project"] + extras] if record["project"] else []
    contents += [package.rpartition("/")[2] for package in record["packages"] or ()]
    return (
        record["key"],
        record["python"],
        "in use" if record["in_use"] else f"{time_span(max(0, time.time() - record['used']))} ago",
        ", ".join(contents)[:_LONGEST_CONTENTS] or "-",
    )


def _prune(folder: str, arguments: argparse.Namespace) -> None:
    from shoal._venvs import maintenance

    if not 0 <= arguments.days < math.inf:
        raise BadUsage(f"--days must be zero or more, not {arguments.days:g}")
    seconds = 0 if arguments.all else arguments.days * _DAY
    maintenance.remove_remains(folder)
    found = maintenance.all_stored(folder)
    kept = [stored for stored in found if not maintenance.remove_if_idle(folder, stored.key, seconds)]
    in_use = sum(stored.in_use for stored in kept)
    print(f"Removed {len(found) - len(kept)}, kept {len(kept)}{f' ({in_use} in use)' if in_use else ''}.")
