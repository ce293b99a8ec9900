"""Takes several engines through a connection and its pushes, together."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from shoal import Error, WaitTimeout, weights

from ._clients import Client, Engine, Offer, Status, client_for, has_mixed_versions
from ._worker_state import ASLEEP

TIMEOUT = 600.0
_GRACE = 30.0  # for the engines to say why a push failed. One whose host is lost never does.

Send = Callable[[Callable[[], bool]], weights.Report]
"""Runs the senders' part of a push, given a function that says whether to give up."""


def ends_in(offers: Iterable[Offer], kind: str) -> list[weights.Description]:
    """The receivers that are "sliced", or "whole"."""
    return [weights.Description.from_text(offer["ends"][kind]) for offer in offers if kind in offer["ends"]]


class NotConnected(Error):
    """An engine has restarted, missed a push, or been connected to another trainer."""


class WorkerFailed(Error):
    """Its message names the engine already."""


class _Consequence(WorkerFailed):
    """The worker has only seen another end fail."""


class EngineGroup:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._clients = [client_for(engine, number) for number, engine in enumerate(engines)]
        self._connection, self._pushes = "", 0
        self._calls: list[Future[Any]] = []  # the last

    def describe(self, senders: Iterable[weights.Description], **options: Any) -> list[Offer]:
        self._connection, self._pushes = secrets.token_hex(8), 0
        texts = [sender.to_text() for sender in senders]

        def describe(client: Client) -> list[Any]:
            offers = _call(client, "shoal_describe", self._connection, texts, options)
            client.connected(options.get("name"))
            return offers

        return [offer for offers in self._run(describe, TIMEOUT) for offer in offers]

    def connect(self, ends: dict[str, list[weights.Description]]) -> None:
        texts = {kind: [end.to_text() for end in some] for kind, some in ends.items()}
        self._run(lambda client: _call(client, "shoal_connect", self._connection, texts), TIMEOUT)

    def check(self, timeout: float | None) -> None:
        """Raises unless every engine can take a push. It changes nothing."""
        # An engine's client cannot be shared with a call that is still out.
        for client, call in zip(self._clients, self._calls, strict=False):
            if not call.done():
                raise Error(f"{client.name} has not answered its last call; once it does, call connect()")
        statuses = self._run(self._status, timeout)
        for client, status in zip(self._clients, statuses, strict=True):
            if any("weights" in worker["sleeping"] for worker in status):
                raise Error(f"cannot push to {client.name}: {ASLEEP}")
            # Ends count their pushes, so a worker that has missed one would never meet the senders again.
            if any(worker["pushes"] != self._pushes for worker in status):
                raise NotConnected(
                    f"{client.name} has restarted, missed a push, or has another trainer now; call connect()"
                )

    def push(self, send: Send, timeout: float | None) -> tuple[weights.Report, int]:
        """Returns what `send` did, and the bytes that all workers received."""
        loads = self._start(lambda client: self._load(client, timeout))
        self._pushes += 1
        try:
            report = send(lambda: any(load.done() and load.exception() for load in loads))
        except BaseException as error:
            # The program may end on this error, and the servers that are whole must have resumed by then.
            wait(loads, min(timeout or _GRACE, _GRACE))
            if isinstance(error, TimeoutError) or not isinstance(error, Exception):
                raise
            failures = [load.exception() for load in loads if load.done()]
            for failure in failures:
                if failure and not isinstance(failure, _Consequence):
                    if not isinstance(failure, WorkerFailed):  # its call says only that it is gone
                        raise Error(f"{failure}\nThe sender saw: {error}") from error
                    raise failure from error
            raise
        return report, sum(worker["bytes_moved"] for status in self._results(timeout) for worker in status)

    def _status(self, client: Client) -> Status:
        return _call(client, "shoal_status", self._connection)

    def _load(self, client: Client, timeout: float | None) -> Status:
        try:
            status = _call(client, client.load, self._connection, timeout)
        except Exception:
            with contextlib.suppress(Exception):  # it may be gone
                if has_mixed_versions(self._status(client)):
                    _call(client, "shoal_mark_torn", self._connection)
            raise
        client.pushed(status[0]["version"])
        return status

    def _run(self, task: Callable[[Client], Any], timeout: float | None) -> list[Any]:
        self._start(task)
        return self._results(timeout)

    def _start(self, task: Callable[[Client], Any]) -> list[Future[Any]]:
        """Not in an executor, whose threads would keep the process from exiting while an engine hangs."""
        self._calls = [Future[Any]() for _ in self._clients]
        for client, call in zip(self._clients, self._calls, strict=True):
            run = functools.partial(_settle, call, task, client)
            threading.Thread(target=run, name="shoal-vllm", daemon=True).start()
        return self._calls

    def _results(self, timeout: float | None) -> list[Any]:
        wait(self._calls, timeout)
        _raise_cause([failure for call in self._calls if call.done() and (failure := call.exception())])
        for client, call in zip(self._clients, self._calls, strict=True):
            if not call.done():
                raise WaitTimeout(f"waited {timeout:g} s for {client.name}")
        return [call.result() for call in self._calls]


def _settle(call: Future[Any], task: Callable[[Client], Any], client: Client) -> None:
    try:
        call.set_result(task(client))
    except WorkerFailed as error:
        call.set_exception(error)
    except BaseException as error:
        text = str(error) if isinstance(error, Error) else repr(error)
        if "shoal_describe" in text:
            text += '\nInstall Shoal beside it, and give it the weight-transfer config {"backend": "shoal"}.'
        call.set_exception(Error(f"{client.name} failed: {text}"))


def _call(client: Client, method: str, *args: Any) -> list[Any]:
    replies = client.call(method, *args)
    failures = [
        (_Consequence if "shoal.weights._errors." in reply["failure"] else WorkerFailed)(
            f"worker {rank} of {client.name} failed: {reply['failure']}"
        )
        for rank, reply in enumerate(replies)
        if "failure" in reply
    ]
    _raise_cause(failures)
    return [reply["value"] for reply in replies]


def _raise_cause(failures: Sequence[BaseException]) -> None:
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, _Consequence))
