"""Stands in for the driver on another host: joins the run, starts the agent, and answers questions.

Calls and their data pass through its native threads, and never through Python.
"""

import contextlib
import functools
import json
import os
import pickle
import queue
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shoal import _core
from shoal._errors import Error, Unreachable
from shoal._net import addresses, handshake, messages
from shoal._net.connection import Connection
from shoal._net.run_network import RunNetwork
from shoal._observe.records.run_folder import connect
from shoal._runtime import PACKAGE
from shoal._util import timeouts

from .agent import AgentProcess
from .host import ThisHost, usable_cpus
from .links import Dial, Links, in_background

_FIRST_TRIES, _LATER_TRIES = 7, 20  # at first the cause may be a wrong secret
_PARENTS_TO_TRY = 2  # before the driver itself is asked to be one


def main(name: str, own_code: str) -> None:
    del sys.argv[1:]
    # A scheduler sends these to every process. The agent gives the workers their grace period.
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda *_: None)
    name = name or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    folder = tempfile.mkdtemp(prefix="shoal-host-")
    try:
        HostDaemon(name, json.loads(sys.stdin.buffer.readline()), folder).serve(bool(own_code))
    except (Error, OSError) as error:
        sys.exit(f"shoal: {name}: {error}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class HostDaemon:
    def __init__(self, name: str, join_config: dict[str, Any], folder: str) -> None:
        self._name, self._folder = name, folder
        self._secret = bytes.fromhex(join_config["secret"])
        self._lost_after: float = join_config["lost_after"]
        self._shares_sigterm: bool = join_config["shares_sigterm"]
        self._host: ThisHost | None = None
        if join_config["leaves_at_sigterm"]:
            signal.signal(signal.SIGTERM, self._begin_leaving)
        self._has_relay = threading.Event()
        self._depth = 1
        self._driver, self._address = self._find_driver(join_config["listen_addresses"])
        self._listener = handshake.Listener([self._address], self._secret, self._on_connection)

    def serve(self, own_code: bool) -> None:
        listen_address = self._address, self._listener.ports[self._address]
        greeting = {"name": self._name, "listen_address": listen_address, "cpus": usable_cpus()}
        welcome = self._ask_driver("join", greeting | {"drivers_address": self._driver[0]})
        self._number: int = welcome["number"]
        network = RunNetwork(self._secret, self._number, self._address, self._lost_after, {}, self._driver)
        network.save(self._folder)
        with contextlib.closing(AgentProcess(welcome["run"], self._number)) as agent:
            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
            places = os.fsencode(self._folder), os.fsencode(PACKAGE)
            patience = round(self._lost_after * 1e9)
            self._relay = _core.Relay(
                agent.take_socket(), self._number, *places, welcome["settings"], patience
            )
            self._links = Links(self._relay, self._number, self._name, self._lost_after)
            self._has_relay.set()
            host = ThisHost(self._number, self._name, self._folder, agent.pid, own_code=own_code)
            host.listen_address, self._host = listen_address, host
            if self._shares_sigterm:
                signal.signal(signal.SIGTERM, lambda *_: in_background(self._pass_on_sigterm))
            self._trouble = ""
            # Unlike a native wait, a join runs signal handlers.
            in_background(self._handle_events, host).join()
            trouble = self._relay.close() or self._trouble
        host.remove_leftovers()
        if trouble:
            raise Error(trouble)
        self._leave()

    def _find_driver(self, listen_addresses: list[tuple[str, int]]) -> tuple[tuple[str, int], str]:
        """The first of its addresses that answers, and the one from which this host got through."""
        sources = addresses.own_addresses() if os.environ.get(addresses.OVERRIDE) else []

        def own_address_toward(address: str, port: int) -> str:
            source = next((one for one in sources if (":" in one) == (":" in address)), None)
            with self._dial_driver((address, port), "try", source, _FIRST_TRIES) as driver:
                return str(driver.getsockname()[0])

        threads, troubles = ThreadPoolExecutor(len(listen_addresses)), []
        tries = [threads.submit(own_address_toward, *listen_address) for listen_address in listen_addresses]
        threads.shutdown(wait=False)
        for (address, port), attempt in zip(listen_addresses, tries, strict=True):
            if (trouble := attempt.exception()) is None:
                return (address, port), attempt.result()
            troubles.append(f"\n  {trouble}")
        raise Error(
            f"cannot reach the driver. {addresses.OVERRIDE} chooses an interface or network. "
            f"Tried:{''.join(troubles)}"
        )

    def _dial_driver(
        self, listen_address: tuple[str, int], purpose: str, source: str | None, tries: int
    ) -> Connection:
        """Thousands of hosts may call it at once, and it then turns the slowest away."""
        dial = functools.partial(handshake.dial, *listen_address, self._secret, purpose, source)
        lost_after = 0 if purpose == "try" else self._lost_after  # that address may not be the driver's
        for attempt in range(tries - 1):
            with contextlib.suppress(handshake.TurnedAway):
                return dial(lost_after=lost_after)
            time.sleep(random.uniform(0, timeouts.ASK_AGAIN * 2 ** min(attempt, 6)))
        return dial(lost_after=lost_after)

    def _dialler(self, number: int, listen_address: tuple[str, int], **options: Any) -> Dial:
        if number == 0:
            return lambda purpose: self._dial_driver(self._driver, purpose, self._address, _LATER_TRIES)
        return functools.partial(handshake.dial, *listen_address, self._secret, **options)

    def _ask_driver(self, purpose: str, question: object = None) -> Any:
        while True:
            with self._dialler(0, self._driver)(purpose) as driver, contextlib.suppress(OSError):
                handshake.keep_alive(driver, self._lost_after)
                if question is not None:
                    messages.send(driver, question)
                return messages.receive(driver)
            # Too many hosts wait to be expected, or else the next dial will fail.
            time.sleep(timeouts.ASK_AGAIN)

    def _handle_events(self, host: ThisHost) -> None:
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        in_background(self._answer_requests, requests, host)
        is_in_run = self._attach_to_parent()
        while is_in_run and (event := self._relay.next_host_event()):
            if event.kind is _core.HostEventKind.message:
                requests.put(event.message)
            elif event.kind is _core.HostEventKind.wanted:
                self._links.dial_peer(event.host, self._dialler(event.host, event.listen_address))
            else:
                is_in_run = self._attach_to_parent()
        requests.put(None)

    def _attach_to_parent(self) -> bool:
        """False if the run has ended, or goes on without this host."""
        failures, heard = 0, time.monotonic()
        while True:
            try:
                place = self._ask_driver(f"place {self._number} {failures >= _PARENTS_TO_TRY:d}")
            except handshake.NotListening:
                return False
            except Unreachable:
                if self._relay.is_cut_off() or time.monotonic() - heard >= self._lost_after:
                    self._trouble = "it was cut off from the driver, so its workers were ended"
                    return False
                time.sleep(timeouts.ASK_AGAIN)
                continue
            if place is None:
                return False
            parent, listen_address, move, self._depth = place
            dial = self._dialler(parent, listen_address, patience=self._lost_after / 4)
            with contextlib.suppress(Unreachable):
                self._relay.set_parent(parent, self._links.dial_parent(dial, move))
                return True
            failures, heard = failures + 1, time.monotonic()

    def _answer_requests(self, requests: queue.SimpleQueue[bytes | None], host: ThisHost) -> None:
        while message := requests.get():
            number, request = pickle.loads(message)
            answer = _answer(request, host)
            if number:
                self._relay.tell_driver(pickle.dumps((number, answer)))

    def _leave(self) -> None:
        """After its children. It gives up on them in time for its own parent not to give up on it."""
        with contextlib.suppress(Error):
            for child in self._relay.wait_for_children(timeouts.HOST_LEAVING * 0.75**self._depth):
                self._ask_driver(f"late {child}")
        self._relay.hang_up()

    def _on_connection(self, purpose: str, peer: Connection) -> None:
        self._has_relay.wait()  # for a moment at most, since no host knows of this one before its welcome
        if purpose.startswith("attach "):
            in_background(self._attach, int(purpose.split()[1]), peer)
        else:
            self._links.accept(purpose, peer)

    def _begin_leaving(self, *_: object) -> None:
        """A host whose workers have all ended may still have items of theirs to hand on."""
        if not (self._host and self._host.has_had_workers):
            os._exit(128 + signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._relay.say_leaving()

    def _pass_on_sigterm(self) -> None:
        with contextlib.suppress(Error, OSError):
            self._dialler(0, self._driver)("sigterm").close()

    def _attach(self, worker: int, terminal: socket.socket) -> None:
        def pass_on(source: socket.socket, target: socket.socket) -> None:
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_WR)

        with (
            terminal,
            contextlib.suppress(OSError),
            connect(self._folder, f"worker-{worker}.socket") as debugger,
        ):
            in_background(pass_on, terminal, debugger)
            pass_on(debugger, terminal)


def _answer(request: bytes, host: ThisHost) -> bytes:
    value, error = None, None
    try:
        function, args, kwargs = pickle.loads(request)
        value = function(host, *args, **kwargs)
    except Exception as raised:
        error = raised
    try:
        return pickle.dumps((value, error))
    except (pickle.PicklingError, AttributeError, TypeError) as trouble:
        text = f"{host.name} could not send its answer, {error or value!r}: {trouble}"
        return pickle.dumps((None, Error(text)))
