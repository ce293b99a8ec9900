"""The ways to reach one engine, and what each can do around a push. None imports vLLM."""

from __future__ import annotations

import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from shoal import Error

from ._adapters import SCHEME

Offer = dict[str, Any]  # what a worker says of itself and its ends
Status = list[dict[str, Any]]  # by worker


class LLM(Protocol):
    def collective_rpc(self, method: str, *, args: tuple[Any, ...]) -> list[Any]: ...


Engine: TypeAlias = LLM | str | Callable[..., Any]
"""A `vllm.LLM`, a server's URL, or a function `call(method, args)` that runs an engine's `collective_rpc`."""


class Client:
    """Reaches only the workers."""

    def __init__(self, name: str, call: Callable[..., Any]) -> None:
        self.name, self._call = name, call

    def call(self, method: str, *args: Any) -> list[dict[str, Any]]:
        return list(self._call(method, args=args))

    def connected(self, offers: list[Offer], adapter: str | None) -> None:
        """Before the first push."""

    def pause(self, status: Status) -> None:
        """Before a push."""

    def pushed(self, version: int) -> None:
        """Once all its workers have the push."""

    def resume(self, status: Status) -> None:
        """After a push, even one that failed."""


class LlmClient(Client):
    """An `LLM` runs only while it is called, so it needs no pause."""

    def __init__(self, name: str, llm: Any) -> None:
        super().__init__(name, llm.collective_rpc)
        self._llm = llm

    def pushed(self, version: int) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise Error("it could not empty its prefix cache, which holds what older weights computed")
        self._llm.llm_engine.reset_encoder_cache()
        self._llm.update_weight_version(str(version))


class ServerClient(Client):
    def __init__(self, url: str) -> None:
        self._url = root_of(url)
        super().__init__(f"the vLLM server at {self._url}", self._collective_rpc)
        # Descriptions hold secrets, which are not for a proxy.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._unlisted: str | None = None  # an adapter's name
        self._is_held = False

    def connected(self, offers: list[Offer], adapter: str | None) -> None:
        workers = json.loads(self._request("/get_world_size"))["world_size"]
        if workers > len(offers) and not offers[0]["is_own_server"]:
            raise Error(
                f"it balances load over replicas, so only {len(offers)} of its {workers} workers answer. "
                "Run a server for each replica, and give all their URLs."
            )
        self._unlisted = adapter

    def pause(self, status: Status) -> None:
        """One that its owner has paused, or put to sleep, stays so."""
        is_paused = json.loads(self._request("/is_paused"))["is_paused"]
        self._is_held = not is_paused or any(worker["is_held"] for worker in status)
        if not is_paused:
            self.call("shoal_hold", True)
        self._request("/pause?mode=keep&clear_cache=true", {})

    def pushed(self, version: int) -> None:
        self._request("/update_weight_version", {"new_version": str(version)})
        if name := self._unlisted:
            models = json.loads(self._request("/v1/models"))["data"]
            listed = {model["id"]: model["root"] for model in models}
            if listed.get(name) != SCHEME + name:
                self._request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": SCHEME + name})
            self._unlisted = None

    def resume(self, status: Status) -> None:
        """Requests to a half-written model wait for the next push."""
        if self._is_held and not any(worker["is_torn"] or worker["sleeping"] for worker in status):
            self._request("/resume", {})
            self.call("shoal_hold", False)
        self._is_held = False

    def _collective_rpc(self, method: str, args: tuple[Any, ...]) -> Any:
        return json.loads(self._request("/collective_rpc", {"method": method, "args": args}))["results"]

    def _request(self, route: str, body: Any = None) -> bytes:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(urllib.request.Request(self._url + route, data, headers)) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            problem = f"{route} gave {error.code}: {error.read().decode(errors='replace')}"
            if error.code == 500 and route == "/collective_rpc":
                problem = f"{body['method']} through {problem}"
            if error.code in (403, 404):
                variable = "ALLOW_RUNTIME_LORA_UPDATING" if "lora" in route else "SERVER_DEV_MODE"
                problem += f"\nStart it with VLLM_{variable}=1."
            raise Error(problem) from None


def root_of(url: str) -> str:
    if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
        raise ValueError(f"a vLLM server's URL is like http://host:8000, not {url!r}")
    return url.rstrip("/").removesuffix("/v1")


def client_for(engine: Engine, number: int) -> Client:
    name = f"vLLM engine {number}"
    if isinstance(engine, str):
        return ServerClient(engine)
    if hasattr(llm := getattr(engine, "__self__", engine), "llm_engine"):
        return LlmClient(name, llm)
    if callable(engine):
        return Client(name, engine)
    raise TypeError(
        f"an engine is a vllm.LLM, a server's URL, or a function that runs collective_rpc; "
        f"not a {type(engine).__name__}"
    )
