"""Another host of the run, by way of its daemon."""

import concurrent.futures
import itertools
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate

from shoal import _core
from shoal._errors import HostLost
from shoal._util import timeouts

from .gpus import Gpus
from .host import Host, P, T, ThisHost

_quiet_until = 0.0


class RemoteHost(Host):
    def __init__(self, driver: _core.Driver, number: int, greeting: dict[str, Any]) -> None:
        super().__init__(number, greeting["name"])
        self._driver = driver
        self.listen_address = greeting["listen_address"]
        self.drivers_address: str = greeting["drivers_address"]
        self._cpus: int = greeting["cpus"]
        self._gpus: Gpus | None = None
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._unanswered: dict[int, concurrent.futures.Future[bytes | None]] = {}
        self._is_gone = False

    @property
    def loss(self) -> str:
        return self._driver.loss_of(self.number)

    def run(self, function: Callable[Concatenate[ThisHost, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        number, answer = next(self._numbers), concurrent.futures.Future[bytes | None]()
        with self._lock:
            if self._is_gone:
                answer.set_result(None)
            else:
                self._unanswered[number] = answer
        try:
            self._send(number, function, args, kwargs)
            if concurrent.futures.wait([answer], timeouts.STILL_WAITING).not_done:
                _report_wait(self.name)
            pickled = answer.result()
        finally:
            with self._lock:
                self._unanswered.pop(number, None)
        if pickled is None:
            raise HostLost(f"host {self.name} was lost: {self.loss or 'the cluster was stopped'}")
        value, error = pickle.loads(pickled)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def cpus(self) -> int:
        return self._cpus

    def gpus(self) -> Gpus:
        self._gpus = self._gpus or self.run(ThisHost.gpus)
        return self._gpus

    def tell(
        self, function: Callable[Concatenate[ThisHost, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._send(0, function, args, kwargs)

    def hear(self, message: bytes) -> None:
        number, pickled = pickle.loads(message)
        with self._lock:
            if answer := self._unanswered.pop(number, None):
                answer.set_result(pickled)

    def note_gone(self) -> None:
        """No more answers will come."""
        with self._lock:
            self._is_gone = True
            while self._unanswered:
                self._unanswered.popitem()[1].set_result(None)

    def _send(self, number: int, *request: object) -> None:
        self._driver.tell_host(self.number, pickle.dumps((number, pickle.dumps(request))))


def _report_wait(host: str) -> None:
    """Of one host at a time, since all those below a frozen one wait with it."""
    global _quiet_until
    if (now := time.monotonic()) >= _quiet_until:
        _quiet_until = now + timeouts.STILL_WAITING
        _core.report(f"still waiting for host {host} to answer")
