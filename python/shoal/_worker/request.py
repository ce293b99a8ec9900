"""One call, from its arguments to its reply."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from shoal import _core
from shoal._errors import Error
from shoal._runtime import Runtime

from . import state

if TYPE_CHECKING:
    from shoal._serde.unpacking import CallInputs

_DATA = frozenset({type(None), int, float, str, list, tuple, dict})  # which are spared a slower check


class Request:
    def __init__(self, runtime: Runtime, work: _core.WorkItem) -> None:
        self.work = work
        self.hosted = state.own
        self.cut_short = False  # by a stop, which the driver reports if no reply comes
        self._is_cut_off = False
        self._runtime = runtime
        self._inputs: CallInputs | None = None

    @property
    def padding(self) -> int:
        return self._inputs.padding if self._inputs else 0

    def refuse_if_torn(self) -> None:
        if self.hosted.unusable_weights and self.work.call_kind is not _core.CallKind.push:
            self.hosted.refuse_call()

    def take_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        extras = self.work.take_extras()
        if extras is None:
            return self.work.take_arguments()
        from shoal._serde.unpacking import CallInputs

        self._inputs = CallInputs(*extras)
        return self._inputs.unpack(self.work)

    def succeed(self, value: object) -> None:
        if (
            type(value) not in _DATA
            and isinstance(value, Iterator | AsyncIterator)
            and hasattr(value, "__qualname__")
        ):
            raise TypeError(f"{self.work.method}() is a generator; call it with mesh.stream()")
        if self.cut_short:
            return
        if not self.work.answers:
            value = None
        elif self._inputs:
            value = self._inputs.wrap(value)
        self.work.send_result(self._dump(value, "result"))

    def send_item(self, item: object) -> None:
        self.refuse_if_torn()  # a push may have failed since the stream was opened
        self.work.send_item(self._dump(item if self.work.answers else None, "item"))

    def cut_off(self) -> None:
        """Fails it now, since its guest is leaving. Whatever the method then does is not sent."""
        assert self.hosted.place
        self.fail(Error(f"mesh '{self.hosted.place['mesh']}' was stopped before this call had finished"))
        self.cut_short = self._is_cut_off = True

    def fail(self, error: BaseException) -> None:
        if not self._runtime.joined:
            raise error  # the method forked, and this ends the child as it would in any program
        if self._is_cut_off:
            return
        if isinstance(error, state.Interrupted):
            return  # the driver reports a call that the stop cut short
        self.work.free_a_descriptor()  # the error may be that there are none, and imports need one
        from shoal._serde.failures import send_error

        send_error(self._runtime, self.work, error)

    def _dump(self, value: object, what: str) -> _core.Blob:
        began = time.monotonic_ns()
        try:
            if (blob := _core.dump_plain(self._runtime.node, value)) is not None:
                return blob
            from shoal._serde.pickling import Pickler  # slow to import, and many workers never need it

            return Pickler(self._runtime).pack(value)
        except Exception as error:
            error.add_note(f"The {what} of {self.work.method}() could not be sent.")
            raise
        finally:
            self.work.note_packing(time.monotonic_ns() - began)
