"""Work is never lost in silence: a stop waits for calls, and an error that nobody read fails the program."""

import atexit
import math
import os
import sys
import time
from collections.abc import Sequence

from shoal import _core
from shoal._errors import Error
from shoal._util import timeouts
from shoal._util.words import first_few, indented, time_span

_ERRORS_SHOWN = 8


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (type(error) is SystemExit and not error.code)


def wait_for_calls(
    driver: _core.Driver, workers: Sequence[int], guest: int, stopping: str, stall_after: float | None
) -> None:
    """For those made so far, and those that they make. Only the first kind counts as progress."""
    scope = driver.scope_of(workers, guest)
    began = progress_at = time.monotonic()
    known, has_spoken = driver.backlog(scope)[1], False
    while not driver.wait_for_calls(scope, min(timeouts.STILL_STOPPING / 3, stall_after or math.inf)):
        count, original, lines = driver.backlog(scope)
        now = time.monotonic()
        if original < known:
            progress_at = now
        known = original
        calls = f"{count} call{'s' * (count != 1)}"
        listing = indented(lines + [f"and {count - len(lines)} more"] * (count > len(lines)))
        if count and stall_after is not None and now - progress_at >= stall_after:
            raise Error(
                f"{stopping} was stopped with {calls} unfinished, after {time_span(stall_after)} "
                f"without progress:{listing}\n  To wait longer, read the result first or raise "
                "shoal.start(stall_after=...). Not to wait, cancel() the call or use stop(wait=False)."
            )
        if count and not has_spoken and now - began >= timeouts.STILL_STOPPING:
            _core.report(f"waiting for {calls} before {stopping} stops. Ctrl-C ends the wait.{listing}")
            has_spoken = True


def refuse_unread(errors: list[tuple[str, _core.Failure | None]], *, is_exiting: bool) -> None:
    """While the program holds a future, it may yet read it. Then the verdict waits for the program's exit."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_exiting = is_exiting or bool(
        multiprocessing and multiprocessing.parent_process()
    )  # it runs no exit hooks
    if any(is_exiting or failure is None for _, failure in errors):
        raise _unread([line for line, _ in errors])
    if errors:
        atexit.register(_refuse_at_exit, errors, os.getpid())


def fail_at_exit(error: BaseException) -> None:
    """An exception in an exit hook would leave the status at 0."""
    if isinstance(error, Error):
        print(f"shoal.Error: {error}", file=sys.stderr)
    code = error.code if isinstance(error, SystemExit) else 130 if isinstance(error, KeyboardInterrupt) else 1
    _core.fail_at_exit(code if isinstance(code, int) and code else 1)


def _refuse_at_exit(errors: list[tuple[str, _core.Failure | None]], owner: int) -> None:
    if os.getpid() == owner and (lines := [line for line, it in errors if not (it and it.is_handled)]):
        fail_at_exit(_unread(lines))


def _unread(lines: list[str]) -> Error:
    what = (
        "a call failed, and nobody read its error" if len(lines) == 1 else f"nobody read {len(lines)} errors"
    )
    return Error(
        f"{what}:{indented(first_few(lines, _ERRORS_SHOWN))}\n"
        "  Read each future with result(), or cancel() one whose failure does not matter."
    )
