"""Requests to a vLLM server. They hold secrets, so they follow neither a proxy nor a redirect."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import socket
import urllib.parse
from typing import Any

from shoal import Error

_CONNECT_TIMEOUT = 30.0
# An answer takes as long as a push does, so only probes can tell that the server's host is lost.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 5}
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


def root_of(url: str) -> str:
    if "@" in url:
        raise ValueError("a vLLM server's URL takes no user or password. For a key, set VLLM_API_KEY.")
    parts = urllib.parse.urlsplit(url := url.strip())
    if parts.scheme not in _CONNECTIONS or not parts.hostname:
        raise ValueError(f"a vLLM server's URL is like http://host:8000, not {url!r}")
    return url.rstrip("/").removesuffix("/v1")


def request(root: str, route: str, body: Any = None) -> tuple[int, bytes]:
    """Posts `body` as JSON, if there is one. Returns the answer's status and content."""
    parts = urllib.parse.urlsplit(root)
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    with contextlib.closing(_CONNECTIONS[parts.scheme](parts.netloc, timeout=_CONNECT_TIMEOUT)) as server:
        try:
            server.connect()
        except OSError as error:
            raise Error(f"cannot reach it ({error}). Is it running, and open to this host?") from None
        server.sock.settimeout(None)
        server.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            server.sock.setsockopt(socket.IPPROTO_TCP, option, value)
        server.request(method, parts.path + route, data, _headers())
        with server.getresponse() as response:
            return response.status, response.read()


def _headers() -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY", "").strip():
        if not (key.isascii() and key.isprintable()):  # http.client's own error would quote it
            raise Error("VLLM_API_KEY holds a line break, or another character that a header cannot")
        headers["Authorization"] = f"Bearer {key}"
    return headers
