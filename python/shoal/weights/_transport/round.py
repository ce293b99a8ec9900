"""One push, as one end is to run it, and how that end waits."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from shoal import _core
from shoal._errors import Error, WaitTimeout
from shoal._util import timeouts

from .._errors import Refused

SLICE_SECONDS = 0.25


@dataclass(frozen=True)
class Round:
    series: int
    number: int
    timeout: float | None = None
    least_version: int = 0
    named_version: int = 0  # by the sender's user
    is_new_version: bool = True
    is_given_up: Callable[[], bool] = bool
    is_closed: Callable[[], bool] = bool
    on_wait: Callable[[bool], object] = bool  # before each slice, with whether it is before the start

    def wait(
        self,
        copier: _core.CopyEngine,
        step: Callable[[float], bool],
        while_joining: Callable[[float], None] | None = None,
    ) -> None:
        """`while_joining` marks a wait before the start, and is given the seconds that it has taken."""
        moved, since, has_spoken = copier.bytes_moved(), time.monotonic(), False
        self.on_wait(while_joining is not None)
        while not step(min(SLICE_SECONDS, self.timeout or SLICE_SECONDS)):
            self.on_wait(while_joining is not None)
            if self.is_closed():
                raise Error("this end of the channel was closed during the push")
            if moved != copier.bytes_moved():
                moved, since = copier.bytes_moved(), time.monotonic()
            waited = time.monotonic() - since
            # A rank whose call failed before it could say so to its peers will never come.
            if while_joining and self.is_given_up():
                if step(SLICE_SECONDS):
                    return
                raise Refused(f"the push failed while waiting for {copier.laggards()}")
            if self.timeout is not None and waited >= self.timeout:
                raise WaitTimeout(f"waited {self.timeout:g} s for {copier.laggards()}")
            if waited >= timeouts.STILL_WAITING and not has_spoken:
                _core.report(f"still waiting for {copier.laggards()}")
                has_spoken = True
            if while_joining:
                while_joining(waited)


def checked_version(version: int | None) -> int:
    """As a Round names it."""
    if version is None:
        return 0
    if isinstance(version, bool) or not hasattr(version, "__index__"):
        raise TypeError(f"a version is a whole number, not {version!r}")
    if not 0 < version < 1 << 63:
        raise ValueError(
            f"a version is at least 1 and fits 63 bits, which {version} does not; 0 means unpushed"
        )
    return int(version)
