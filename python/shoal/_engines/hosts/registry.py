"""The hosts of a run, in the driver. An engine starts a daemon on each other host, and this admits it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from shoal import _core
from shoal._errors import Error
from shoal._observe.records.run_folder import RunFolder
from shoal._runtime import PACKAGE
from shoal._util import timeouts
from shoal._util.words import first_few

from .agent import OwnAgent
from .host import Host, ThisHost

if TYPE_CHECKING:
    from shoal._net.connection import Connection
    from shoal._net.handshake import Listener

    from .remote_host import RemoteHost
    from .tree import HostTree

FANOUT = 16
"""How many children a host has in the tree of hosts. A run with no more hosts needs no tree."""

_MOST_NAMED = 16

_DAEMON = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from shoal._engines.hosts import daemon; daemon.main(*sys.argv[2:])"
)


def daemon_command(name: str = "", *, python: str = sys.executable, own_code: bool = False) -> list[str]:
    """A daemon reads `HostRegistry.join_config()` from stdin, and ends with the run or when it is cut off.

    Args:
        name: Of its host. By default SLURM's name for the node, or else the host name.
        own_code: Its directory and import path have the user's code, in place of the driver's.
    """
    home = os.path.dirname(PACKAGE)
    return [python, "-c", _DAEMON, home, name, "own" if own_code else ""]


class HostRegistry:
    def __init__(
        self, folder: RunFolder, host: str, agent: OwnAgent, lost_after: float, join_timeout: float
    ) -> None:
        self.own_host = ThisHost(0, host, folder.path, agent.pid)
        self.lost_after, self.join_timeout = lost_after, join_timeout
        self.late: list[Host] = []  # that did not answer when it closed
        self.folder, self._agent = folder, agent
        self.grace = agent.settings["grace_ns"] / 1e9
        self.closed = threading.Event()
        self._secret = os.urandom(32)
        self._listener: Listener | None = None
        self._tree: HostTree | None = None
        self._hosts: list[RemoteHost] = []
        self._has_had_sigterm = False
        self._journals: threading.Thread | None = None  # takes what other hosts' workers log
        self._reached: dict[Host, set[Host]] = {}

    def join_config(
        self, preferred: Sequence[str] = (), shares_sigterm: bool = False, leaves_at_sigterm: bool = False
    ) -> bytes:
        """One line, which holds the run's secret.

        Args:
            preferred: Addresses that this host is known by.
            shares_sigterm: A host daemon's SIGTERM is the whole run's.
            leaves_at_sigterm: It comes to the daemon alone, and means that its host will soon go.
        """
        import json

        from shoal._net.addresses import own_addresses
        from shoal._net.handshake import Listener

        from .tree import HostTree

        if self._listener is None:
            welcome = {"run": self.folder.run, "settings": self._agent.settings}
            driver, name = self._agent.driver, self.own_host.name
            self._tree = HostTree(driver, name, self._secret, self.lost_after, welcome, FANOUT)
            self._listener = Listener(own_addresses(preferred), self._secret, self._on_connection)
            self._receive_journals()
        listen_addresses = list(self._listener.ports.items())
        record = {
            "secret": self._secret.hex(),
            "listen_addresses": listen_addresses,
            "lost_after": self.lost_after,
            "shares_sigterm": shares_sigterm,
            "leaves_at_sigterm": leaves_at_sigterm,
        }
        return json.dumps(record).encode() + b"\n"

    def admit(self, names: Sequence[str], check: Callable[[list[str]], object]) -> list[Host]:
        """Waits `join_timeout` for the host daemons of these hosts, and returns the hosts in that order.

        `check` is called now and then with the names still missing, and raises if one will never come.
        Otherwise what it returns, such as their stderr, goes into the error at the time-out.
        """
        assert self._tree, "join_config() comes first"
        began, has_spoken = time.monotonic(), False
        with self._tree.expecting(names) as numbers:
            while missing := self._tree.missing(numbers, 0.1):
                detail = check(missing) or ""
                waited = time.monotonic() - began
                if waited >= self.join_timeout:
                    raise Error(f"{self._who_is_missing(missing, waited)} (join_timeout).\n{detail}".rstrip())
                if waited >= timeouts.STILL_WAITING and not has_spoken:
                    _core.report(f"{self._who_is_missing(missing, waited)}; still waiting.")
                    has_spoken = True
        new = [self._tree[numbers[name]] for name in names]
        self._add_hosts(new)
        return list(new)

    def waiting(self) -> set[str]:
        """The names of the host daemons that have come before `admit` was called for them."""
        return self._tree.waiting() if self._tree else set()

    def check_reach(self, hosts: Iterable[Host], purpose: str) -> None:
        """Raises unless they can connect to each other."""
        if len(distinct := list(dict.fromkeys(hosts))) < 2:
            return
        from .reach import pairs_to_try, refuse_unless_reached

        untried = pairs_to_try(distinct, self._reached)
        refuse_unless_reached(untried, purpose)
        for host, others in untried.items():
            self._reached.setdefault(host, set()).update(others)

    def stop_workers(self, workers: Collection[int]) -> None:
        """Returns at once."""
        self._agent.driver.stop([worker for worker in self._agent.driver.workers() if worker in workers])

    @property
    def exit_timeout(self) -> float | None:
        """For workers to exit. A frozen host would never say that they have."""
        return self.grace + timeouts.HOST_LEAVING if self._hosts else None

    def close(self) -> None:
        """After the driver has said goodbye to them."""
        self.closed.set()
        self.own_host.remove_leftovers()
        if self._listener is None or self._tree is None:
            return
        from shoal._net import run_network

        run_network.forget(self.folder.path)
        with contextlib.closing(self._listener):  # by which hosts say which of their children are late
            self.late = list(self._tree.close())
        if self._journals:
            self._journals.join(timeouts.LAST_FIGURES)
        if late := [host.name for host in self.late]:
            _core.report(
                f"{', '.join(first_few(late, _MOST_NAMED))} did not answer at the end. "
                "Workers there end when it runs again."
            )

    def _on_connection(self, purpose: str, peer: Connection) -> None:
        assert self._tree
        if purpose == "sigterm" and not self._has_had_sigterm:
            self._has_had_sigterm = True
            os.kill(os.getpid(), signal.SIGTERM)
        self._tree.accept(purpose, peer)

    def _receive_journals(self) -> None:
        from shoal._observe.records.delivery import receive

        arguments = self.folder.path, self._agent.driver.open_journals()
        self._journals = threading.Thread(target=receive, args=arguments, name="shoal-journal", daemon=True)
        self._journals.start()

    def _who_is_missing(self, missing: list[str], waited: float) -> str:
        from shoal._net.addresses import in_words

        assert self._listener
        given = ", ".join(in_words(*listen_address) for listen_address in self._listener.ports.items())
        names = ", ".join(first_few(missing, _MOST_NAMED))
        return f"{names} did not join the run in {waited:.0f} s, given the driver's address {given}"

    def _add_hosts(self, new: list[RemoteHost]) -> None:
        from shoal._net.run_network import RunNetwork

        assert self._listener
        if not self._hosts:
            address = new[0].drivers_address
            self.own_host.listen_address = address, self._listener.ports[address]
        self._hosts += new
        self._listener.keep_only(host.drivers_address for host in self._hosts)
        listen_addresses = {host.name: host.listen_address for host in self._hosts}
        RunNetwork(self._secret, 0, self.own_host.listen_address[0], self.lost_after, listen_addresses).save(
            self.folder.path
        )
