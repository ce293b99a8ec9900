"""Ends a worker when its vLLM or SGLang server ends unasked.

AReaL would drop every rollout that fails, and ask the dead server for another, for ever.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from typing import Any

from areal.infra import RemoteInfEngine


def end_with_servers_of(engine: Any) -> None:
    """Before it launches any. AReaL's engines for both servers wrap a `RemoteInfEngine`."""
    remote = getattr(engine, "_engine", engine)
    if not isinstance(remote, RemoteInfEngine):
        return
    launch, shut_down = remote.backend.launch_server, remote._shutdown_one_server
    needed: set[subprocess.Popen[bytes]] = set()

    def watch(server: subprocess.Popen[bytes]) -> None:
        code = server.wait()
        if server in needed:
            how = f"was killed by {_name_of(-code)}" if code < 0 else f"ended with code {code}"
            message = f"Its inference server (pid {server.pid}) {how}. `shoal logs` has the server's output."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)

    def launch_watched(server_args: dict[str, Any]) -> Any:
        needed.add(server := launch(server_args))
        threading.Thread(target=watch, args=[server], name="shoal-areal-server", daemon=True).start()
        return server

    def shut_down_unwatched(server_info: Any) -> None:
        needed.discard(server_info.process)
        shut_down(server_info)

    remote.backend.launch_server, remote._shutdown_one_server = launch_watched, shut_down_unwatched


def _name_of(number: int) -> str:
    return {int(one): one.name for one in signal.Signals}.get(number, f"signal {number}")
