"""Where a run's time went, as text."""

import sys

from shoal._errors import Error
from shoal._util.words import fine_span, printable, table, time_span

from ..records.accounts import MethodTime, RoleTime, methods_of, roles_of
from ..records.runs import Run
from ..records.state import State
from .serving import tables_of

_MOST_METHODS = 8
_LEAST_SHARE = 0.001


def text_of(run: Run, state: State, *, full: bool = False) -> str:
    """With `full`, however little time a method took."""
    age, methods = run.age(state), methods_of(run, state)
    rows = [("ROLE", "RANKS", "BUSY", "CALLS", "QUEUED", "MOVING", "RUNNING", "STRAGGLER")]
    left_out = 0
    for role in roles_of(run, state):
        rows.append((_title_of(role), str(role.ranks), f"{role.busy:.0%}", "", "", "", "", ""))
        its = [method for method in methods if method.mesh == role.name]
        shown = [
            method
            for place, method in enumerate(its)
            if full
            or method.straggler
            or (place < _MOST_METHODS and method.moving + method.running >= _LEAST_SHARE * age * method.ranks)
        ]
        rows += map(_row_of, shown)
        left_out += len(its) - len(shown)
    heading = f"Run {run.name} {'has taken' if state.condition == 'running' else 'took'} {time_span(age)}."
    if not methods:
        return "\n".join([printable(f"{heading} It has no finished call on record."), *tables_of(state)])
    lines = [printable(f"{heading} Calls and times are totals for the average rank."), table(rows)]
    if left_out:
        lines.append(f"{left_out} more took little time: shoal summary --all {run.id}")
    return "\n".join([*lines, *tables_of(state)])


def print_at_end(folder: str) -> None:
    try:
        run = Run.at(folder)
        text = text_of(run, run.status())
    except Error as error:
        text = printable(f"no summary can be made: {error}")
    print(f"shoal: {text}", file=sys.stderr)


def _title_of(role: RoleTime) -> str:
    return (role.name or "the driver") + (f" (inside {role.inside})" if role.inside else "")


def _row_of(method: MethodTime) -> tuple[str, str, str, str, str, str, str, str]:
    title = {"span": f"span {method.name}", "send": f"sending {method.name}()"}.get(method.kind)
    calls = f"{method.calls / method.ranks:,.1f}".removesuffix(".0")
    queued, moving, running = (
        fine_span(seconds / method.ranks) if seconds else "-"
        for seconds in (method.queued, method.moving, method.running)
    )
    slow = method.straggler
    straggler = (
        f"rank {slow.rank}: {fine_span(slow.seconds)} a call, others {fine_span(slow.others)}" if slow else ""
    )
    return (
        f"- {title or f'{method.name}()'}",
        str(method.ranks),
        "",
        calls,
        queued,
        moving,
        running,
        straggler,
    )
