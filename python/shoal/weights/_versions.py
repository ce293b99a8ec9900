"""Which weights a target holds, and a way to keep them still while it reads them."""

from __future__ import annotations

import sys
import threading
import time

from shoal import _core
from shoal._errors import Error
from shoal._util import timeouts
from shoal._util.words import first_few
from shoal._worker import state
from shoal._worker.readers import Block, readers

from ._errors import Refused
from ._transport.round import SLICE_SECONDS, Round

_MOST_NAMED = 4


def version() -> int:
    """In a target: of the weights that it holds. Equal numbers mean equal weights, and 0 means unpushed."""
    return _target("version").version


def reading() -> Reading:
    """In a target, from any thread or task: no push lands inside this block, which gives the version."""
    caller = sys._getframe(1)
    return Reading(
        _target("reading"), f"the reading() block at {caller.f_code.co_filename}:{caller.f_lineno}"
    )


class Reading:
    """For `with` or `async with`, once. It raises `Incomplete` if the weights are half written."""

    __module__ = "shoal.weights"

    def __init__(self, target: state.HostedActor, name: str) -> None:
        self._target, self._block, self._was_entered = target, Block(name), False

    def __enter__(self) -> int:
        self._use()
        opened = threading.Event()
        # Pushes are written by the main thread, so to wait for one there would be for ever.
        readers.open(
            self._block, opened.set, may_wait=threading.current_thread() is not threading.main_thread()
        )
        opened.wait()
        return self._enter()

    async def __aenter__(self) -> int:
        import asyncio
        from concurrent.futures import Future

        self._use()
        opened = Future[None]()
        opened.set_running_or_notify_cancel()  # so that a cancelled task leaves it alone
        readers.open(self._block, lambda: opened.set_result(None))
        try:
            if not opened.done():
                await asyncio.wrap_future(opened)
        except BaseException:
            readers.close(self._block)
            raise
        return self._enter()

    def __exit__(self, *error: object) -> None:
        state.enclosing_block.set(self._outer)
        readers.close(self._block)

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def _use(self) -> None:
        if self._was_entered:
            raise Error("a reading() block can be entered once; call weights.reading() for each")
        self._was_entered = True

    def _enter(self) -> int:
        if self._target.unusable_weights:
            readers.close(self._block)
            self._target.refuse_call()
        self._outer = state.enclosing_block.get()
        state.enclosing_block.set(self._block)
        return self._target.version


def wait_for_readers(target: state.HostedActor, push: Round) -> None:
    """New blocks are held back from here until `readers.let_through()`. Tasks go on meanwhile."""
    readers.hold_back(target)
    speak_at = time.monotonic() + timeouts.STILL_WAITING
    while names := readers.in_the_way():
        blocks = ", ".join(first_few(sorted(set(names)), _MOST_NAMED))
        if push.is_given_up():
            raise Refused(f"the push failed while waiting for {blocks}")
        if time.monotonic() >= speak_at:
            speak_at = float("inf")
            _core.report(
                f"a push is still waiting for {blocks}. That must not wait for a push or for its source. "
                "If it reads no weights, give it a thread or an executor of its own."
            )
        state.run_to_end(readers.wait_for_one(SLICE_SECONDS))


def _target(function: str) -> state.HostedActor:
    if (acting := state.acting()).place is None:
        raise Error(
            f"weights.{function}() is for a channel's target, and this process is no worker. "
            "A Receiver has its own `version`, and writes only while it is called."
        )
    # A plain thread does not know which of a worker's actors started it.
    targets = [hosted for hosted in state.hosted_actors.values() if hosted.versions]
    target = targets[0] if len(targets) == 1 and state.acting_in_task.get(None) is None else acting
    target.has_read_version = True
    return target
