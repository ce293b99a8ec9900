"""The actor in each of the workers through which agents reach an engine."""

from __future__ import annotations

import importlib
import socket
import threading
from typing import Any, cast

from .._interface import require
from ._engines import Engines

PROXY_SERVER = "areal.experimental.openai.proxy.proxy_rollout_server"
# Only AReaL's own schedulers call these. They take no key, and would let anyone run code in the worker.
_CONTROL_ROUTES = ("/alloc_ports", "/call", "/configure", "/create_engine", "/set_env")


class Proxy(Engines):
    """Serves AReaL's OpenAI and Anthropic routes on a thread. The controller's calls stay Shoal's."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        names = "app", "_engine", "_server_host", "_setup_openai_client"
        require("AReaL", {f"{PROXY_SERVER}:{name}": [] for name in names})
        import uvicorn

        self._proxy = cast("Any", importlib.import_module(PROXY_SERVER))
        self._proxy._server_host = self._ip  # by which it decides whether the default admin key will do
        routes = self._proxy.app.router.routes
        routes[:] = [route for route in routes if getattr(route, "path", None) not in _CONTROL_ROUTES]
        family = socket.AF_INET6 if ":" in self._ip else socket.AF_INET
        listener = socket.create_server((self._ip, 0), family=family)
        self._ports[0] = str(listener.getsockname()[1])
        # An agent's connection idles while its tools run.
        config = uvicorn.Config(self._proxy.app, log_level="warning", timeout_keep_alive=300)
        threading.Thread(target=uvicorn.Server(config).run, args=[[listener]], daemon=True).start()

    def call(self, name: str, method: str, broadcast: bool | None, arguments: Any) -> Any:
        result = super().call(name, method, broadcast, arguments)
        if method == "initialize":
            self._proxy._engine = self._engines[name]
            self._proxy._setup_openai_client()
        return result

    def __shoal_shutdown__(self) -> None:
        for engine in self._engines.values():  # which the controller leaves to the server
            engine.destroy()
        super().__shoal_shutdown__()
