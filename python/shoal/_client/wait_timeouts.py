"""The text of a `WaitTimeout`.

The full report takes a moment and signals every worker, which a loop that polls with a time-out should not
pay for. So it is made when the text is first read, or else just before the cluster stops.
"""

import contextlib
import weakref
from typing import Any

from shoal import _core
from shoal._errors import Error, WaitTimeout
from shoal._runtime import runtimes

_unread: weakref.WeakSet[WaitTimeout] = weakref.WeakSet()
_looks: dict[str, Any] | None = None


def timeout_of(call: _core.Call, summary: str) -> WaitTimeout:
    error = WaitTimeout(summary)
    error._elaborate = lambda: _report(call, summary)
    _unread.add(error)
    return error


def elaborate_all() -> None:
    """From one look at each run, however many there are."""
    global _looks
    _looks = {}
    try:
        for error in list(_unread):
            str(error)
    finally:
        _looks = None


def _report(call: _core.Call, summary: str) -> str:
    from shoal._observe.doctor import report
    from shoal._observe.records import runs

    looks = {} if _looks is None else _looks
    with contextlib.suppress(Error):
        for runtime in runtimes():
            if call.is_on(runtime.node) and not call.wait(0):
                if runtime.run not in looks:
                    looks[runtime.run] = runs.Run.at(runtime.folder).examine()
                return "\n".join(
                    [summary.partition("\n")[0], *report.lines(looks[runtime.run], subject=call.id)]
                )
    return summary
