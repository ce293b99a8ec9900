"""Decides whether a Ray worker's end was a fault, and has it put into words."""

import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from shoal import _core

from . import board, ray_logs, threads

_AS_RAY_ENDS_ONE = (0, 1, -signal.SIGKILL, -signal.SIGTERM)


def ending(
    reporter: _core.DeathReporter,
    record: Mapping[str, Any],
    facts: Mapping[str, Any],
    code: int,
    *,
    peak_bytes: int,
    raylet: int,
) -> dict[str, str]:
    """Its last phase and detail. A negative `code` is a signal."""
    cause = ray_logs.cause_of_end(facts["logs"], facts["ray_id"], raylet) if "logs" in facts else "unknown"
    if cause == "ray":
        return {"phase": "stopped", "detail": "ended by Ray"}
    if cause == "constructor":
        return {"phase": "stopped", "detail": "its constructor raised"}
    if cause == "unknown" and code in _AS_RAY_ENDS_ONE:
        how = f"exit code {code}" if code >= 0 else signal.Signals(-code).name
        return {"phase": "stopped", "detail": f"ended with {how}; Ray's log does not say at whose wish"}

    how = ""
    if cause == "memory":
        how = "was killed by Ray's memory monitor"
    elif cause == "itself" and ray_logs.got_sigterm(facts["logs"], facts["ray_id"], record["pid"]):
        how = "was ended by SIGTERM"
    method, call = board.latest(record["calls"])
    stderr = ray_logs.stderr_in(facts.get("errors") or "")
    story = reporter.death_cause(
        pid=record["pid"],
        signal=max(0, -code),
        code=max(0, code),
        peak_bytes=peak_bytes,
        method=method,
        call=call["count"],
        open_calls=sum(call["open"] for call in record["calls"].values()),
        seconds=call["seconds"],
        errors=stderr.lines,
        quiet_seconds=stderr.quiet_seconds,
        crash=stderr.crash,
        shortage=_shortage_behind(stderr.lines),
        how=how,
    )
    return {"phase": "dead", "detail": story}


def _shortage_behind(lines: list[str]) -> str:
    shortage = _core.shortage_behind("\n".join(lines[-8:]))
    limit = _core.room_for_threads(os.getpid())
    return f"{limit[1]} {threads.ADVICE}" if limit and "on threads" in shortage else shortage


def tell_ray(facts: Mapping[str, Any], text: str) -> None:
    """By way of the worker's log, which Ray shows to the driver. This process's stderr is the raylet's."""
    try:
        with open(facts.get("errors") or "", "a", encoding="utf-8") as log:
            log.write(f"{text}\n")
    except OSError:
        print(text, file=sys.stderr, flush=True)
