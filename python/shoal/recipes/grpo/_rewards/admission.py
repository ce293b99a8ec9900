"""Lets a call have a reward worker to itself, whichever processes the other calls come from."""

import contextlib
import math
import time
from collections.abc import Iterator
from uuid import UUID

ASK_AGAIN = 0.05  # seconds after which a call that was turned away comes back
_KEPT = 1.0  # seconds, so that a reservation ends even if its caller was cancelled or died


class Admission:
    """Calls are turned away and do not wait here, where their deadlines would run and a crash end them."""

    def __init__(self) -> None:
        self._open = 0
        self._ticket: UUID | None = None
        self._reserved_until = 0.0

    def reserve(self, ticket: UUID) -> bool:
        """Whether the call with this ticket would now be alone."""
        if self._holder() in (None, ticket):
            self._ticket, self._reserved_until = ticket, time.monotonic() + _KEPT
        return self._ticket == ticket and not self._open

    @contextlib.contextmanager
    def __call__(self, ticket: UUID | None) -> Iterator[bool]:
        """Whether the call may run."""
        if ticket != self._holder():
            yield False
            return
        self._open += 1
        if ticket:
            self._reserved_until = math.inf
        try:
            yield True
        finally:
            self._open -= 1
            if ticket:
                self._reserved_until = 0.0

    def _holder(self) -> UUID | None:
        return self._ticket if time.monotonic() < self._reserved_until else None
