"""A failure's way from the worker where it happened to the exception that the caller sees."""

import contextlib
import os
import traceback

from shoal import _core
from shoal._errors import (
    Cancelled,
    Error,
    HostLost,
    KeyMoved,
    QueueClosed,
    RemoteError,
    WaitTimeout,
    WorkerDied,
    WorkerOverran,
)
from shoal._runtime import PACKAGE, Runtime, runtimes

_OWN_FILES = os.path.join(PACKAGE, "_"), os.path.join(PACKAGE, "weights"), "<frozen importlib"
_LONGEST_SUMMARY = 300
_LONGEST_TRACEBACK = 100_000
# As SystemExit and its kin would end the caller, these would end its loop or pass for its own time-out.
_MISLEADING = (StopIteration, StopAsyncIteration, WaitTimeout)
_KINDS = {_core.Cause.cancelled: Cancelled, _core.Cause.key_moved: KeyMoved, _core.Cause.closed: QueueClosed}


def send_error(runtime: Runtime, work: _core.WorkItem, error: BaseException) -> None:
    exception, summary = packed(runtime, error), summary_of(error)
    details = "\n".join(filter(None, [traceback_of(error), _core.shortage_behind(summary)]))
    work.send_error(summary, _core.printable(_shortened(details, _LONGEST_TRACEBACK).encode()), exception)


def packed(runtime: Runtime, error: BaseException) -> _core.Blob:
    from .pickling import Pickler, dumps_in_band

    message = _message_of(error)
    pickled = None
    if isinstance(error, Exception) and not isinstance(error, _MISLEADING):
        with contextlib.suppress(Exception):
            pickled = dumps_in_band(error)
    type_name = _name_of(type(error))
    try:
        return Pickler(runtime).pack((type_name, message, pickled))
    except Error:  # too large to send
        return Pickler(runtime).pack((type_name, _shortened(message, _LONGEST_SUMMARY), None))


def summary_of(error: BaseException) -> str:
    message = _message_of(error)
    if isinstance(error, WorkerDied | WaitTimeout):
        message = message.partition("\n")[0]
    return _shortened(
        " ".join(f"{_name_of(type(error))}: {message}".split()).removesuffix(":"), _LONGEST_SUMMARY
    )


def exception_for(failure: _core.Failure) -> Exception:
    if failure.cause is _core.Cause.raised:
        return _rebuild(failure)
    if (has_overrun := failure.cause is _core.Cause.overran) or failure.cause is _core.Cause.died:
        text = failure.text
        if failure.host_lost:
            text += "".join(runtime.cause_of_loss(text) for runtime in runtimes())
        died = (WorkerOverran if has_overrun else HostLost if failure.host_lost else WorkerDied)(text)
        died.rank = failure.rank
        died.signal = failure.signal or None
        died.exit_code = None if failure.signal or failure.host_lost else failure.exit_code
        return died
    return _KINDS.get(failure.cause, Error)(failure.text)


def _rebuild(failure: _core.Failure) -> Exception:
    import pickle

    if not failure.exception:  # it came from the core
        return Error(_in_full(failure))
    type_name, message, pickled = failure.exception.load()
    error = None
    if pickled is not None:
        with contextlib.suppress(Exception):
            error = pickle.loads(pickled)
    if not isinstance(error, Exception):
        error = RemoteError(f"{type_name}: {message}" if message else type_name)
        error.rank = failure.rank
        error.type_name = type_name
    # Not add_note(), which a frozen dataclass refuses.
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), _in_full(failure)]
    return error


def _in_full(failure: _core.Failure) -> str:
    return "\n".join(filter(None, [failure.text, failure.details]))


def traceback_of(error: BaseException) -> str:
    """Without Shoal's frames, in the exception or in any that it holds."""
    whole = traceback.TracebackException.from_exception(error, compact=True)
    parts = [whole]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_OWN_FILES)]
        parts += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return "".join(whole.format()).rstrip()


def _name_of(kind: type) -> str:
    return (
        kind.__qualname__
        if kind.__module__ in ("builtins", "__main__")
        else f"{kind.__module__}.{kind.__qualname__}"
    )


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ failed)"


def _shortened(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
