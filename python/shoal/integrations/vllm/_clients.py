"""The ways to reach one engine, and what each can do around a push. None imports vLLM."""

from __future__ import annotations

import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Protocol, TypeAlias

from shoal import Error

from . import _http
from ._adapters import SCHEME

Offer = dict[str, Any]  # what a worker says of itself and its ends
Status = list[dict[str, Any]]  # by worker

STALE_CACHE = "it could not empty its prefix cache, which holds what older weights computed"


class LLM(Protocol):
    def collective_rpc(self, method: str, *, args: tuple[Any, ...]) -> list[Any]: ...


Engine: TypeAlias = LLM | str | Callable[..., Any]
"""A `vllm.LLM`, a server's URL, or a function `call(method, args)` that runs an engine's `collective_rpc`."""


def has_mixed_versions(status: Status) -> bool:
    """Then each worker may be whole, but not the engine."""
    return len({worker["version"] for worker in status}) > 1


class Client:
    """Reaches only the workers."""

    load = "shoal_receive"
    """The call that takes a push."""

    def __init__(self, name: str, call: Callable[..., Any]) -> None:
        self.name, self._call = name, call

    def call(self, method: str, *args: Any) -> list[dict[str, Any]]:
        return list(self._call(method, args=args))

    def connected(self, adapter: str | None) -> None:
        """Before the first push."""

    def pushed(self, version: int) -> None:
        """Once all its workers have the push."""


class LlmClient(Client):
    """An `LLM` runs only while it is called, so it needs no pause."""

    def __init__(self, name: str, llm: Any) -> None:
        super().__init__(name, llm.collective_rpc)
        self._llm = llm

    def pushed(self, version: int) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise Error(STALE_CACHE)
        self._llm.llm_engine.reset_encoder_cache()
        self._llm.update_weight_version(str(version))


class ServerClient(Client):
    """The server itself pauses, empties its caches and resumes; see _server.py."""

    load = "shoal_push"

    def __init__(self, url: str) -> None:
        self._url = _http.root_of(url)
        super().__init__(f"the vLLM server at {self._url}", self._collective_rpc)
        self._unlisted: str | None = None  # an adapter's name

    def connected(self, adapter: str | None) -> None:
        if not self.call("shoal_can_push")[0]["value"]:
            raise Error(
                "its API process has not loaded Shoal's plugin. Install Shoal beside it, use vLLM's Python "
                "front end, and if VLLM_PLUGINS is set, add shoal to it."
            )
        self._unlisted = adapter if adapter and not self._lists(adapter) else None

    def pushed(self, version: int) -> None:
        if name := self._unlisted:
            self._request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": SCHEME + name})
            self._unlisted = None

    def _lists(self, adapter: str) -> bool:
        models = json.loads(self._request("/v1/models"))["data"]
        return any((model["id"], model["root"]) == (adapter, SCHEME + adapter) for model in models)

    def _collective_rpc(self, method: str, args: tuple[Any, ...]) -> Any:
        return json.loads(self._request("/collective_rpc", {"method": method, "args": args}))["results"]

    def _request(self, route: str, body: Any = None) -> bytes:
        status, answer = _http.request(self._url, route, body)
        if status == HTTPStatus.OK:
            return answer
        problem = f"{route} gave {status}: {answer.decode(errors='replace')}"
        if status == HTTPStatus.INTERNAL_SERVER_ERROR and route == "/collective_rpc":
            problem = f"{body['method']} through {problem}"
        elif status == HTTPStatus.UNAUTHORIZED:
            problem += "\nSet VLLM_API_KEY to its key, for the trainer."
        elif status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            variable = "ALLOW_RUNTIME_LORA_UPDATING" if "lora" in route else "SERVER_DEV_MODE"
            problem += f"\nStart it with VLLM_{variable}=1."
        raise Error(problem)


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
