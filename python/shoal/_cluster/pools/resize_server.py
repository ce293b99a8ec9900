"""The driver's end of `shoal resize`: a line of JSON each way, over a socket in the run's folder."""

import contextlib
import json
import os
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from shoal import _core
from shoal._client.pool import Pool
from shoal._errors import Error
from shoal._observe.records.run_folder import POOLS_SOCKET, socket_address
from shoal._util import timeouts

_CREDENTIALS = struct.Struct("iII")  # process, user, group
_LONGEST_REQUEST = 4096


class ResizeServer:
    def __init__(self, folder: str, find: Callable[[str], Pool[Any]]) -> None:
        self._path, self._find = os.path.join(folder, POOLS_SOCKET), find
        self._listener, self._closed = socket.socket(socket.AF_UNIX), threading.Event()
        self._thread = threading.Thread(target=self._accept, name="shoal-resizes", daemon=True)
        try:
            with socket_address(folder, POOLS_SOCKET) as address:
                self._listener.bind(address)
            self._listener.listen()
        except OSError as error:
            _core.report(f"`shoal resize` cannot reach this run: {error}")
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes its thread
        self._thread.join()
        self._listener.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                peer, _ = self._listener.accept()
            except OSError:  # it was shut down, or the driver has no descriptor to spare
                self._closed.wait(1)
            else:
                threading.Thread(target=self._serve, args=(peer,), name="shoal-resize", daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), peer, peer.makefile("rb") as lines:
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] in (os.geteuid(), 0):  # as for the agent's socket
                peer.settimeout(timeouts.AGENT_ANSWER)
                answer = self._answer(json.loads(lines.readline(_LONGEST_REQUEST)))
                peer.sendall(json.dumps(answer).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _answer(self, request: dict[str, Any]) -> dict[str, object]:
        try:
            pool, size = self._find(request["pool"]), request["size"]
        except (LookupError, TypeError) as error:
            return {"bad_usage": str(error)}
        try:
            before = len(pool)
            pool.resize(size).result()
            after = len(pool)  # which a later resize may have set
        except (Error, ValueError, TypeError) as error:
            return {"refusal": f"{type(error).__name__}: {error}"}
        if after != before:
            _core.report(f"`shoal resize` took pool '{pool.name}' from {before} to {after}")
        return {"before": before, "size": after}
