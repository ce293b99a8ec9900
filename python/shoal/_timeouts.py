"""The text of a `WaitTimeout`.

The full report takes a moment and signals every worker, which a loop that polls with a time-out should not
pay for. So it is made when the text is first read, or else just before the cluster stops.
"""

import weakref

from . import _core
from ._errors import Error, WaitTimeout
from ._runtime import runtimes

_unread: weakref.WeakSet[WaitTimeout] = weakref.WeakSet()


def timeout_of(call: _core.Call, summary: str) -> WaitTimeout:
    error = WaitTimeout(summary)
    error._elaborate = lambda: _report(call, summary)
    _unread.add(error)
    return error


def elaborate_all() -> None:
    for error in list(_unread):
        str(error)


def _report(call: _core.Call, summary: str) -> str:
    from ._diagnose import report, runs

    try:
        for runtime in runtimes():
            if call.is_on(runtime.node) and not call.wait(0):
                state = runs.Run.at(runtime.folder).examine()
                return "\n".join([summary.partition("\n")[0], *report.lines(state, subject=call.id)])
    except Error:
        pass
    return summary
