"""Requests to a vLLM server. They hold its key, so they follow neither a proxy nor a redirect."""

import json
import os
import urllib.parse
from http import HTTPStatus
from typing import Any

import aiohttp

import shoal

GENERATE, VERSION, MODELS, HEALTH = "/inference/v1/generate", "/weight_info", "/v1/models", "/health"

_ADVICE_IF_MISSING = {
    GENERATE: "Start it with --enable-scale-out.",
    VERSION: "Start it with VLLM_SERVER_DEV_MODE=1, or if it gets no pushes give the sampler min_version=0.",
}
_CONNECT_SECONDS = 30.0
_IDLE_SECONDS = 2.0  # under the 5 after which vLLM closes a connection


class Unavailable(Exception):
    """The server cannot sample now, through no fault of the request's."""


class Paused(Unavailable):
    """It refuses requests until its owner resumes it. vLLM 0.29 holds them instead."""


class Missing(shoal.Error):
    """The server was started without a route."""


class Client:
    """For one event loop."""

    def __init__(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url := url.strip())
        if "@" in url:
            raise ValueError("a server's URL takes no user or password. For a key, set VLLM_API_KEY")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"a sampler needs a URL like http://host:8000, not {url!r}")
        self._root = url.rstrip("/").removesuffix("/v1")
        self.name = f"the vLLM server at {self._root}"
        self._session: aiohttp.ClientSession | None = None

    async def ask(self, route: str, body: Any = None, seconds: float | None = None) -> Any:
        """Posts `body`, if there is one. No route changes the server, so a broken call is made once more."""
        try:
            return await self._ask(route, body, seconds)
        except (aiohttp.ClientError, TimeoutError):
            pass
        try:
            return await self._ask(route, body, seconds)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"it does not answer ({str(error) or 'timed out'})") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _ask(self, route: str, body: Any, seconds: float | None) -> Any:
        if self._session is None:
            key = os.environ.get("VLLM_API_KEY", "").strip()
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
                headers={"Authorization": f"Bearer {key}"} if key else None,
            )
        async with self._session.request(
            "GET" if body is None else "POST",
            self._root + route,
            json=body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
        ) as response:
            status, text = response.status, await response.text(errors="replace")
        if status == HTTPStatus.OK:
            try:
                return json.loads(text or "null")
            except ValueError:
                pass
        problem = f"{route} gave {status}: {text!r:.500}"
        if status == HTTPStatus.SERVICE_UNAVAILABLE and "Generation is paused" in text:
            raise Paused(problem)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:  # its engine has died, or is half written
            raise Unavailable(problem)
        problem = f"{self.name}: {problem}"
        if status == HTTPStatus.UNAUTHORIZED:
            raise shoal.Error(f"{problem}\nSet VLLM_API_KEY to its key.")
        if status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND) and route in _ADVICE_IF_MISSING:
            raise Missing(f"{problem}\n{_ADVICE_IF_MISSING[route]}")
        raise shoal.Error(problem)
