"""One push, as one end is to run it, and how that end waits."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from shoal import _core
from shoal._errors import Error, WaitTimeout
from shoal._util import timeouts

from .._errors import Refused

_SLICE_SECONDS = 0.25


@dataclass(frozen=True)
class Round:
    series: int
    number: int
    timeout: float | None = None
    least_version: int = 0
    is_new_version: bool = True
    is_given_up: Callable[[], bool] = bool
    is_closed: Callable[[], bool] = bool

    def version_after(self, latest: int) -> int:
        return latest + self.is_new_version

    def wait(
        self, copier: _core.CopyEngine, step: Callable[[float], bool], *, is_before_start: bool = False
    ) -> None:
        moved, since, has_spoken = copier.bytes_moved(), time.monotonic(), False
        while not step(min(_SLICE_SECONDS, self.timeout or _SLICE_SECONDS)):
            if self.is_closed():
                raise Error("this end of the channel was closed during the push")
            if moved != copier.bytes_moved():
                moved, since = copier.bytes_moved(), time.monotonic()
            waited = time.monotonic() - since
            # A rank whose call failed before it could say so in its memory will never come.
            if is_before_start and self.is_given_up() and not step(_SLICE_SECONDS):
                raise Refused(f"the push failed while waiting for {copier.laggards()}")
            if self.timeout is not None and waited >= self.timeout:
                raise WaitTimeout(f"waited {self.timeout:g} s for {copier.laggards()}")
            if waited >= timeouts.STILL_WAITING and not has_spoken:
                _core.report(f"still waiting for {copier.laggards()}")
                has_spoken = True
