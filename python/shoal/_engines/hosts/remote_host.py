"""Another host of the run, by way of its daemon."""

import contextlib
import pickle
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate

from shoal import _core
from shoal._errors import HostLost
from shoal._net import messages
from shoal._net.handshake import keep_alive
from shoal._util import timeouts

from .gpus import Gpus
from .host import Host, P, T, ThisHost


class RemoteHost(Host):
    def __init__(
        self,
        driver: _core.Driver,
        greeting: dict[str, Any],
        connections: dict[str, socket.socket],
        lost_after: float,
        welcome: dict[str, Any],
    ) -> None:
        self._driver = driver
        self._requests = connections["requests"]
        self._requests.settimeout(None)
        self.drivers_address: str = self._requests.getsockname()[0]
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._asked = 0
        for kind in "requests", "lifeline":
            keep_alive(connections[kind], lost_after)
        fds = {kind: connections[kind].detach() for kind in ("lifeline", "calls", "bulk", "agent")}
        name, (address, port) = greeting["name"], greeting["listen_address"]
        super().__init__(driver.add_host(name, address, port, round(lost_after * 1e9), fds), name)
        self.listen_address = address, port
        self._cpus: int = greeting["cpus"]
        self._gpus: Gpus | None = None
        with contextlib.suppress(OSError):  # it then shows as lost
            messages.send(self._requests, welcome | {"number": self.number})

    @property
    def loss(self) -> str:
        return self._driver.loss_of(self.number)

    def run(self, function: Callable[Concatenate[ThisHost, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            self._asked += 1
            try:
                self._send(self._asked, function, args, kwargs)
                answered = 0
                while answered != self._asked:  # an earlier question may have been interrupted
                    if not self._has_news(timeouts.STILL_WAITING):
                        _core.report(f"still waiting for host {self.name} to answer")
                    answered, value, error = messages.receive(self._requests)
            except OSError:
                raise HostLost(f"host {self.name} was lost: {self.loss or 'its connection broke'}") from None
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
        with contextlib.suppress(OSError):
            self._send(0, function, args, kwargs)

    def wait_until_gone(self, deadline: float) -> bool:
        with self._requests, contextlib.suppress(OSError):
            while not self.loss:
                if not self._has_news(deadline - time.monotonic()):
                    return False
                if not self._requests.recv(4096):
                    break
        return True

    def _send(self, number: int, *request: object) -> None:
        with self._sending:
            messages.send(self._requests, (number, pickle.dumps(request)))

    def _has_news(self, seconds: float) -> bool:
        news = select.poll()
        news.register(self._requests, select.POLLIN)
        return bool(news.poll(max(0, seconds) * 1000))
