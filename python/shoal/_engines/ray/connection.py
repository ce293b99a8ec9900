"""The driver's connection to Ray, which its runs share."""

import contextlib
import ctypes
import faulthandler
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

import ray

from shoal._errors import Error
from shoal._util import timeouts
from shoal._util.termination import on_main_thread

# Ray takes these in native code, and resets them when it disconnects.
_SIGNALS = ("SIGTERM", "SIGSEGV", "SIGILL", "SIGFPE", "SIGABRT", "SIGBUS", "SIGTRAP")
_SIGACTION_BYTES = 256  # more than any C library's struct
_ADVICE = "Shoal starts no Ray cluster. Set RAY_ADDRESS to a head's host:port, or give engine='local'."

_lock = threading.Lock()
_users = 0
_is_ours = False
_rays_handler: Any = None


def join() -> None:
    global _users, _is_ours, _rays_handler
    with _lock:
        if ray.util.client.ray.is_connected():
            raise _through_client("this program is connected to Ray as a client")
        if not ray.is_initialized():
            address = _checked_address()
            try:
                with process_kept():
                    ray.init(address=address, logging_level=logging.WARNING)
            except (ConnectionError, RuntimeError) as error:
                raise Error(f"could not join a Ray cluster from this host: {error}\n{_ADVICE}") from error
            _is_ours = True
        elif on_main_thread() and _is_rays(handler := signal.getsignal(signal.SIGTERM)):
            # Shoal would take it for the program's own, and give no notice.
            _rays_handler = handler
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _users += 1


def leave() -> None:
    global _users, _is_ours, _rays_handler
    with _lock:
        _users -= 1
        if _users:
            return
        if _is_ours:
            with process_kept():
                ray.shutdown()
        if _rays_handler and on_main_thread() and _is_shoals(signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, _rays_handler)
        _is_ours, _rays_handler = False, None


def require() -> None:
    """Once it is disconnected, most of Ray's functions would start a cluster."""
    if not ray.is_initialized():
        raise Error("ray.shutdown() was called while this run needed Ray. Stop Shoal's cluster first.")


def _checked_address() -> str:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address.startswith("ray://"):
        raise _through_client(f"RAY_ADDRESS is {address}")
    if address == "auto":
        return address
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdecimal() or int(port) > 65535:
        raise Error(f"RAY_ADDRESS is {address!r}, which is not the address of a head. {_ADVICE}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeouts.RAY_CONNECT).close()
    except OSError as error:
        raise Error(f"no Ray cluster answers at {address}: {error}. {_ADVICE}") from None
    return address


def _through_client(fact: str) -> Error:
    return Error(
        f"{fact}, but Shoal's driver must be on one of the cluster's nodes, where workers can reach it. "
        "Run it there, or with `ray job submit`."
    )


@contextlib.contextmanager
def process_kept() -> Iterator[None]:
    """Undoes what Ray does to signal handlers and to breakpoint()."""
    sigaction = ctypes.CDLL(None).sigaction
    actions = {signal.Signals[name].value: ctypes.create_string_buffer(_SIGACTION_BYTES) for name in _SIGNALS}
    for number, action in actions.items():
        sigaction(number, None, action)
    handler, dumps_faults = signal.getsignal(signal.SIGTERM), faulthandler.is_enabled()
    debugger = os.environ.get("PYTHONBREAKPOINT")
    try:
        yield
    finally:
        os.environ.pop("PYTHONBREAKPOINT", None)
        if debugger is not None:
            os.environ["PYTHONBREAKPOINT"] = debugger
        if not dumps_faults:
            faulthandler.disable()
        if handler is not None and on_main_thread():
            signal.signal(signal.SIGTERM, handler)
        for number, action in actions.items():
            sigaction(number, action, None)


def _is_rays(handler: object) -> bool:
    return getattr(handler, "__module__", "").startswith("ray.")


def _is_shoals(handler: object) -> bool:
    return handler == signal.SIG_DFL or getattr(handler, "__module__", "").startswith("shoal.")
