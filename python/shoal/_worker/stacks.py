"""Lets this process's agent see its stacks, even while it is stuck. src/shoal/recorder/signals.h has the
exchange."""

import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from shoal import _core

_MOST_TASKS = 200

_file: int | None = None  # one for the process, since a signal has one handler
_is_workers = False
_is_guest = False


def serve_in_driver() -> int:
    """Returns the file that stacks are written to."""
    return _serve(_core.new_stack_file()) if _file is None else _file


def serve_in_worker(file: int) -> None:
    global _is_workers
    _is_workers = True
    faulthandler.enable(_serve(file))


def serve_as_guest(file: int) -> None:
    """In another runtime's worker, which reports its own crashes and runs its loops on other threads."""
    global _is_guest
    _is_guest = True
    _serve(file)


def _serve(file: int) -> int:
    global _file
    _file = file
    # The core's handler, which is set last, makes use of the other two.
    try:  # noqa: SIM105 - contextlib is slow to import
        signal.signal(_core.STACK_SIGNAL, lambda number, frame: write_tasks())
    except ValueError:  # not on the main thread
        pass
    faulthandler.register(_core.STACK_SIGNAL, file)
    _core.answer_stack_requests(file)
    return file


def _forget_in_fork() -> None:
    global _file, _is_workers
    if _file is None:
        return
    faulthandler.unregister(_core.STACK_SIGNAL)
    signal.signal(_core.STACK_SIGNAL, signal.SIG_DFL)
    if _is_workers:  # the core has closed the file, so a crash goes to stderr
        faulthandler.enable(2)
    else:
        os.close(_file)
    _file, _is_workers = None, False


os.register_at_fork(after_in_child=_forget_in_fork)


def write_tasks() -> None:
    lines = []
    try:
        for task in _tasks()[:_MOST_TASKS]:
            lines.append("Task (most recent call first):")
            lines += reversed([_line_of(frame) for frame in _frames_of(task.get_coro())])
    except Exception:  # this runs in the middle of the user's code, which must not notice
        lines = []
    if _file is not None:
        os.write(_file, "\n".join([*lines, _core.RUNS_PYTHON, ""]).encode(errors="replace"))


def _tasks() -> list[Any]:
    asyncio = sys.modules.get("asyncio")
    if asyncio and _is_guest:
        every = getattr(asyncio.tasks, "_scheduled_tasks", None) or getattr(asyncio.tasks, "_all_tasks", ())
        return [task for task in list(every) if not task.done()]
    loop = asyncio._get_running_loop() if asyncio else None
    return list(asyncio.all_tasks(loop)) if asyncio and loop else []


def _frames_of(step: Any) -> Iterator[FrameType]:
    """From the task's coroutine to what it awaits, which a thread's stack does not show."""
    while step is not None:
        if type(step).__name__ == "coroutine_wrapper":  # from __await__(), and with no attributes
            step = gc.get_referents(step)[0]
        # A compiled coroutine, as Ray has around a method, may have no frame.
        if frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
            yield frame
        if (
            frame
            and frame.f_globals.get("__name__") == "shoal._worker.event_loop"
            and "steps" in frame.f_locals
        ):
            step = frame.f_locals["method"]  # driven by hand there, and not awaited
        else:
            step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)


def _line_of(frame: FrameType) -> str:
    return f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
