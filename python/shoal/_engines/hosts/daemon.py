"""Stands in for the driver on another host: joins the run, starts the agent, and answers questions.

Calls and their data pass through its native threads, and never through Python.
"""

import contextlib
import json
import os
import pickle
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._net import addresses, handshake, messages
from shoal._net.run_network import RunNetwork
from shoal._observe.records.run_folder import connect
from shoal._runtime import PACKAGE

from .agent import AgentProcess
from .host import ThisHost, usable_cpus
from .registry import CONNECTIONS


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
        self._has_relay = threading.Event()
        self._connections = self._join(join_config["listen_addresses"])
        for kind in "requests", "lifeline":
            handshake.keep_alive(self._connections[kind], self._lost_after)
        self._address: str = self._connections["requests"].getsockname()[0]
        self._listener = handshake.Listener([self._address], self._secret, self._on_connection)

    def serve(self, own_code: bool) -> None:
        requests, listen_address = (
            self._connections["requests"],
            (self._address, self._listener.ports[self._address]),
        )
        messages.send(requests, {"name": self._name, "listen_address": listen_address, "cpus": usable_cpus()})
        welcome = messages.receive(requests)
        self._number: int = welcome["number"]
        driver = requests.getpeername()[:2]
        RunNetwork(self._secret, self._number, self._address, self._lost_after, {}, driver).save(self._folder)
        with contextlib.closing(AgentProcess(welcome["run"], self._number)) as agent:
            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
            fds = {kind: self._connections[kind].detach() for kind in CONNECTIONS if kind != "requests"}
            places = os.fsencode(self._folder), os.fsencode(PACKAGE)
            self._relay = _core.Relay(agent.take_socket(), self._number, *places, welcome["settings"], fds)
            self._has_relay.set()
            host = ThisHost(self._number, self._name, self._folder, agent.pid, own_code=own_code)
            host.listen_address = listen_address
            _in_background(_answer_requests, requests, host)
            if self._shares_sigterm:
                signal.signal(signal.SIGTERM, lambda *_: _in_background(self._pass_on_sigterm))
            _in_background(
                self._connect_on_demand
            ).join()  # which, unlike a native wait, runs signal handlers
            trouble = self._relay.close()
        host.remove_leftovers()
        if trouble:
            raise Error(trouble)

    def _join(self, listen_addresses: list[tuple[str, int]]) -> dict[str, socket.socket]:
        sources = addresses.own_addresses() if os.environ.get(addresses.OVERRIDE) else []

        def source_for(address: str) -> str | None:
            return next((one for one in sources if (":" in one) == (":" in address)), None)

        def dial(listen_address: tuple[str, int], purpose: str) -> socket.socket:
            return handshake.dial(*listen_address, self._secret, purpose, source_for(listen_address[0]))

        threads, troubles = ThreadPoolExecutor(len(listen_addresses)), []
        tries = [
            threads.submit(lambda one: dial(one, "try").close(), listen_address)
            for listen_address in listen_addresses
        ]
        threads.shutdown(wait=False)
        for listen_address, attempt in zip(listen_addresses, tries, strict=True):
            if (trouble := attempt.exception()) is None:
                token = os.urandom(8).hex()
                return {kind: dial(listen_address, f"{kind} {token}") for kind in CONNECTIONS}
            troubles.append(f"\n  {trouble}")
        raise Error(
            f"cannot reach the driver. {addresses.OVERRIDE} chooses an interface or network. "
            f"Tried:{''.join(troubles)}"
        )

    def _on_connection(self, purpose: str, peer: socket.socket) -> None:
        kind, _, number = purpose.partition(" ")
        if kind == "bulk":
            _in_background(self._add_peer, int(number), peer)
        elif kind == "attach":
            _in_background(self._attach, int(number), peer)
        else:
            peer.close()

    def _add_peer(self, number: int, peer: socket.socket) -> None:
        self._has_relay.wait()
        self._relay.add_peer(number, peer.detach(), round(self._lost_after * 1e9))

    def _pass_on_sigterm(self) -> None:
        with contextlib.suppress(Error, OSError):
            address, port = self._connections["requests"].getpeername()[:2]
            handshake.dial(address, port, self._secret, "sigterm", self._address).close()

    def _connect_on_demand(self) -> None:
        while wanted := self._relay.next_wanted_host():
            _in_background(self._connect_to, *wanted)

    def _connect_to(self, number: int, address: str, port: int) -> None:
        try:
            self._add_peer(number, handshake.dial(address, port, self._secret, f"bulk {self._number}"))
        except Error as error:
            self._relay.give_up_on(number, f"{self._name} cannot reach it at {error}")

    def _attach(self, worker: int, terminal: socket.socket) -> None:
        def pass_on(source: socket.socket, target: socket.socket) -> None:
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with (
            terminal,
            contextlib.suppress(OSError),
            connect(self._folder, f"worker-{worker}.socket") as debugger,
        ):
            _in_background(pass_on, terminal, debugger)
            pass_on(debugger, terminal)


def _in_background(function: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _answer_requests(requests: socket.socket, host: ThisHost) -> None:
    with contextlib.suppress(OSError):
        while True:
            number, request = messages.receive(requests)
            value, error = None, None
            try:
                function, args, kwargs = pickle.loads(request)
                value = function(host, *args, **kwargs)
            except Exception as raised:
                error = raised
            try:
                messages.send(requests, (number, value, error))
            except (pickle.PicklingError, AttributeError, TypeError) as trouble:
                text = f"{host.name} could not send its answer, {error or value!r}: {trouble}"
                messages.send(requests, (number, None, Error(text)))
