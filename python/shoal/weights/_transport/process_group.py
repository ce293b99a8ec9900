"""Carries messages over torch's process groups: NCCL between GPUs, and gloo between CPUs."""

from __future__ import annotations

import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from shoal._errors import WaitTimeout
from shoal._net.handshake import connect
from shoal._net.torch_groups import open_store, serve_store
from shoal._util import timeouts

from . import group_backend
from .bootstrap import Bootstrap
from .interface import CarrierFailed, Message, Wait
from .round import Round
from .topology import Topology


class _Runner(threading.Thread):
    """Torch's calls block, and cannot be interrupted. So they run apart from the wait that watches peers."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(name="shoal-group", daemon=True)
        self.error: Exception | None = None
        self.is_idle = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._device = device
        self.start()

    def submit(self, job: Callable[[], object]) -> Self:
        self.error = None
        self.is_idle.clear()
        self._jobs.put(job)
        return self

    def close(self) -> None:
        self._jobs.put(None)
        self.join(timeouts.GROUP_ABORT)

    def run(self) -> None:
        while job := self._jobs.get():
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                with torch.inference_mode():
                    job()
            except Exception as error:
                self.error = error
            del job
            self.is_idle.set()


class _Groups:
    """Some groups of one backend, which all ends use in the order of their numbers."""

    _is_own: bool
    _advice: str

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._groups: dict[int, Any] = {}
        self._ranks: dict[int, dict[int, int]] = {}  # by group and end
        self._runner: _Runner | None = None
        self._is_unfinished = False
        self._wait: Wait | None = None

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        batches: dict[int, list[group_backend.Operation]] = {}
        for messages, verb in (receives, "recv"), (sends, "send"):
            for peer, number, data in messages:
                operation = getattr(self._groups[number], verb), data, self._ranks[number][peer]
                batches.setdefault(number, []).append(operation)
        ordered = [(self._groups[number], batches[number]) for number in sorted(batches)]

        def run() -> None:
            for group, works in [(group, group_backend.start(group, batch)) for group, batch in ordered]:
                group_backend.wait(group, works, self._is_own)

        self._run(run)

    def _open(self, group: Any) -> None:
        """NCCL connects at a group's first operation, in which every rank must take part."""
        if self._name == "nccl":
            group_backend.wait(group, [group.allreduce([torch.zeros(1, device=self._device)])], self._is_own)

    def _run(self, function: Callable[[], object], check: Callable[[], object] = bool) -> None:
        assert self._wait
        self._runner = runner = (self._runner or _Runner(self._device)).submit(function)
        self._is_unfinished = True
        self._wait(lambda seconds: runner.is_idle.wait(seconds) or bool(check()))
        if isinstance(runner.error, WaitTimeout):
            raise runner.error
        if runner.error:
            raise self._failure(runner.error) from runner.error
        self._is_unfinished = False

    def _rest(self) -> None:
        if runner := self._runner:
            self._runner = None
            runner.close()

    def _failure(self, cause: object) -> CarrierFailed:
        """The advice comes first, since the other ends hear only the start, and NCCL's errors are long."""
        return CarrierFailed(f"{self._name} failed. {self._advice} The cause: {cause}")

    def _abort(self) -> None:
        """NCCL's abort can itself block, while the group is still connecting."""
        aborts = [functools.partial(group_backend.abort, group) for group in self._groups.values()]
        for runner in [_Runner(self._device).submit(abort) for abort in aborts]:
            runner.close()
        self._rest()
        self._groups.clear()
        self._is_unfinished = False


class GivenGroup(_Groups):
    """The user's. It is aborted only if a failure leaves a message under way, which would spoil it anyway."""

    _is_own = False
    _advice = "Look for the other ends' errors, and form a new group."

    def __init__(self, group: Any, topology: Topology) -> None:
        ranks = {number: end.group_rank or 0 for number, end in topology.ends.items()}
        if sorted(ranks.values()) != list(range(group.size())):
            raise ValueError(
                f"each of the group's {group.size()} ranks must be exactly one sender or receiver"
            )
        name = group_backend.backend_of(group)[0]
        super().__init__(name, device_for(name, None))
        self._group, self._ranks = group, {0: ranks}

    def begin(self, push: Round, wait: Wait, staging_bytes: int) -> torch.Tensor:
        self._wait = wait
        if not self._groups:
            self._groups[0] = self._group
            self._run(functools.partial(self._open, self._group))
        return torch.empty(staging_bytes, dtype=torch.uint8, device=self._device)

    def finish(self) -> None:
        pass

    def end(self, has_failed: bool) -> None:
        self._wait = None
        if self._is_unfinished:
            self._abort()
        self._rest()


class OwnGroups(_Groups):
    """The ends form them at their first push, and again after one that failed at any of them."""

    _is_own = True
    _advice = 'Look for a firewall between the ends\' hosts, or ask for transport="tcp".'

    def __init__(self, name: str, topology: Topology, bootstrap: Bootstrap) -> None:
        super().__init__(name, device_for(name, topology.ends[bootstrap.own].abilities.gpu))
        self._bootstrap, self._has_forwarders = bootstrap, topology.has_forwarders
        self._ranks = {
            number: {end: rank for rank, end in enumerate(ends)}
            for number, ends in topology.groups_of(bootstrap.own).items()
        }
        self._store: Any = None  # in the first end
        weakref.finalize(self, _close, self._groups, os.getpid())

    def begin(self, push: Round, wait: Wait, staging_bytes: int) -> torch.Tensor:
        self._wait = wait
        # Before the others hear from this end, so that a full GPU stops the push with nothing written.
        staging = torch.empty(staging_bytes, dtype=torch.uint8, device=self._device)
        self._bootstrap.begin(push, wait)
        if not self._bootstrap.all_of(bool(self._groups)):
            self._abort()
            self._form()
        return staging

    def finish(self) -> None:
        """A forwarding receiver that closed its end now could lose what it has just passed on."""
        if self._has_forwarders:
            self._bootstrap.all_of(True)

    def end(self, has_failed: bool) -> None:
        self._wait = None
        self._bootstrap.end(has_failed)
        if has_failed:
            self._abort()
        self._rest()

    def _abort(self) -> None:
        self._store = None  # which ends any wait for it
        super()._abort()

    def _form(self) -> None:
        bootstrap, invitation = self._bootstrap, None
        address = bootstrap.address()
        if bootstrap.own == bootstrap.first:
            self._store = serve_store(address, 0, timeouts.GROUP_FORMING)
            invitation = address, self._store.port, os.urandom(16).hex()
        host, port, key = bootstrap.of_first(invitation)
        groups: dict[int, Any] = {}  # not yet this end's, since a job that was given up may still go on
        began = time.monotonic()

        def join() -> None:
            connect(host, port).close()  # behind a firewall, torch would try again and again
            store = open_store(host, port, timeouts.GROUP_FORMING)
            for number, ranks in self._ranks.items():
                place = ranks[bootstrap.own], len(ranks), address
                groups[number] = group_backend.new_group(self._name, store, f"{key} {number}", *place)
                self._open(groups[number])

        def check() -> None:
            """NCCL sets itself no limit. Groups form in turn, so a later one has longer."""
            bootstrap.check()
            patience = timeouts.GROUP_FORMING * (1 + max([*groups], default=min(self._ranks)))
            if time.monotonic() - began > patience:
                raise self._failure(f"its group did not form in {patience:g} s")

        try:
            self._run(join, check)
        finally:
            self._groups.update(groups)
        bootstrap.all_of(True)


def device_for(name: str, gpu: int | None) -> torch.device:
    """Where a backend's messages lie."""
    if name != "nccl":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if gpu is None else gpu)


def _close(groups: dict[int, Any], owner: int) -> None:
    while groups and os.getpid() == owner:  # a fork has them too, but not their threads
        group_backend.abort(groups.popitem()[1])
