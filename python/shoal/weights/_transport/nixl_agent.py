"""Carries messages with NIXL, over UCX: RDMA where there is a device for it.

An end tells a peer where a message lies in its staging memory. The peer reads it from there, and says so.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import os
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shoal._errors import Error

from .bootstrap import Bootstrap
from .interface import CarrierFailed, Message, Wait
from .round import Round

_OFFER = struct.Struct("<QQ")  # the message's number among those to this peer, and its address
_TAKEN = b"taken"
_SPIN_SECONDS = 1e-3  # UCX moves on only while it is asked
_POLL_SECONDS = 50e-6


class NixlAgent:
    """The ends make theirs at their first push, and again after one that failed at any of them."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap, self._gpu = bootstrap, bootstrap.ends[bootstrap.own].abilities.gpu
        self._agent: Any = None
        self._staging = torch.empty(0)
        self._wait: Wait | None = None
        self._names: dict[int, str] = {}  # of the ends' agents
        self._metadata: dict[int, str] = {}  # of those that this one has yet to talk to
        self._sent: collections.Counter[int] = collections.Counter()
        self._received: collections.Counter[int] = collections.Counter()
        self._offers: dict[tuple[str, int], int] = {}  # addresses, by agent and number
        self._reads: list[Any] = []

    def begin(self, push: Round, wait: Wait, staging_bytes: int) -> torch.Tensor:
        self._wait = wait
        self._bootstrap.begin(push, wait)
        if not self._bootstrap.all_of(self._agent is not None):
            self._drop()
            with _failures():
                self._make(staging_bytes)
        return self._staging

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        wanted: dict[tuple[str, int], Message] = {}
        untaken = len(sends)

        def is_over(seconds: float) -> bool:
            nonlocal untaken
            began = time.monotonic()
            while (waited := time.monotonic() - began) < seconds:
                untaken -= self._hear()
                for key in wanted.keys() & self._offers.keys():
                    self._read(wanted.pop(key), self._offers.pop(key))
                self._reads = [read for read in self._reads if not self._is_done(read)]
                if not (untaken or wanted or self._reads):
                    return True
                time.sleep(0 if self._reads or waited < _SPIN_SECONDS else _POLL_SECONDS)
            return False

        assert self._wait
        with _failures():
            for message in receives:
                wanted[self._name_of(message.peer), self._received[message.peer]] = message
                self._received[message.peer] += 1
            for peer, _, data in sends:
                self._agent.send_notif(self._name_of(peer), _OFFER.pack(self._sent[peer], data.data_ptr()))
                self._sent[peer] += 1
            self._wait(is_over)

    def finish(self) -> None:
        """An end that closed now could lose its last word to a peer."""
        self._bootstrap.all_of(True)

    def end(self, has_failed: bool) -> None:
        self._wait = None
        self._bootstrap.end(has_failed)
        if has_failed:
            self._drop()

    def _make(self, staging_bytes: int) -> None:
        os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # or SIGHUP would only make it log more
        try:
            import nixl
        except ImportError as error:
            raise Error(f"NIXL cannot be imported: {error}. Install shoal[nixl].") from None

        # With no thread of its own, it uses no processor between pushes, and opens no port for metadata.
        config = nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False)
        name, device = os.urandom(16).hex(), "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        self._agent = nixl.nixl_agent(name, config)
        self._agent.register_memory(self._staging)
        self._agent.staging = self._staging  # which must not be freed before it, whoever still holds it
        metadata = base64.b64encode(self._agent.get_agent_metadata()).decode()
        for end, its in self._bootstrap.gather((name, metadata)).items():
            self._names[end], self._metadata[end] = its

    def _drop(self) -> None:
        self._reads, self._agent = [], None
        for table in self._sent, self._received, self._offers:
            table.clear()

    def _name_of(self, peer: int) -> str:
        if metadata := self._metadata.pop(peer, None):
            self._agent.add_remote_agent(base64.b64decode(metadata))
        return self._names[peer]

    def _hear(self) -> int:
        """Returns how many of this end's messages have been taken meanwhile."""
        taken = 0
        for name, notes in self._agent.get_new_notifs().items():
            taken += notes.count(_TAKEN)
            for number, address in (_OFFER.unpack(note) for note in notes if note != _TAKEN):
                self._offers[name, number] = address
        return taken

    def _read(self, message: Message, address: int) -> None:
        agent, gpu = self._agent, self._bootstrap.ends[message.peer].abilities.gpu
        region = address, message.data.nbytes, gpu or 0
        remote = agent.get_xfer_descs([region], "DRAM" if gpu is None else "VRAM")
        local = agent.get_xfer_descs(message.data)
        self._reads.append(agent.initialize_xfer("READ", local, remote, self._names[message.peer], _TAKEN))
        agent.transfer(self._reads[-1])

    def _is_done(self, read: Any) -> bool:
        if (state := self._agent.check_xfer_state(read)) == "ERR":
            raise RuntimeError("a read was refused")
        return bool(state == "DONE")


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    """NIXL's exceptions have no class in common."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise CarrierFailed(
            f'nixl failed: {error}\nUCX_LOG_LEVEL=info says more; transport="tcp" does without it.'
        ) from None
