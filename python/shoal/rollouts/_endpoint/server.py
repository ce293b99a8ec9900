"""Listens, and lets in the requests that have an episode's key."""

import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Iterator
from typing import Self

from aiohttp import web

from shoal.rollouts._chat import Chat
from shoal.rollouts._endpoint.admission import Admission, no_key
from shoal.rollouts._endpoint.protocol import Refusal, events, read_question

_MOST_BYTES = 16 << 20
_MODELS = {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "shoal"}]}
_NO_RESPONSES = (
    "this endpoint speaks OpenAI's Chat Completions API, and not its Responses API. With openai-agents, call "
    'agents.set_default_openai_api("chat_completions") first; with openai, client.chat.completions.create()'
)


class Endpoint:
    """Serves OpenAI's chat API on the event loop that starts it, which must be that of the episodes.

    Args:
        host: The one address of this machine to listen on. The port is any that is free.
    """

    __module__ = "shoal.rollouts"

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._family, self._host = _resolved(host)
        self._admitted: dict[str, Admission] = {}
        self._runner: web.AppRunner | None = None

    @property
    def base_url(self) -> str:
        """For an OpenAI client."""
        if not self._runner:
            raise RuntimeError(
                "the endpoint is not serving. Use it within `async with Endpoint() as endpoint:`"
            )
        host = f"[{self._host}]" if self._family == socket.AF_INET6 else self._host
        return f"http://{host}:{self._runner.addresses[0][1]}/v1"

    async def start(self) -> Self:
        if self._runner:
            raise RuntimeError(f"the endpoint is serving already, at {self.base_url}")
        listener = socket.create_server((self._host, 0), family=self._family)
        application = web.Application(client_max_size=_MOST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._serve)
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        self._runner = runner
        return self

    async def close(self) -> None:
        for admission in self._admitted.values():
            admission.close()
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextlib.contextmanager
    def admit(self, chat: Chat) -> Iterator[str]:
        """Gives an API key whose requests are that episode's turns, until the block ends.

        What the block raises after its last request found no room becomes `OutOfTokens`.
        """
        if not isinstance(chat, Chat):
            raise TypeError(f"admit() takes the Chat that an episode's function is given, not {chat!r:.80}")
        key = f"shoal-{secrets.token_urlsafe(24)}"
        admission = self._admitted[key] = Admission(chat)
        try:
            yield key
        except Exception as error:
            if admission.out_of_tokens:
                raise admission.out_of_tokens from error
            raise
        finally:
            self._admitted.pop(key).close()

    async def _serve(self, request: web.Request) -> web.Response:
        try:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not (admission := self._admitted.get(key.strip())):
                raise no_key()
            match request.method, request.path.rstrip("/"):
                case "POST", "/v1/chat/completions":
                    return await _complete(request, admission)
                case "GET", "/v1/models":
                    return web.json_response(_MODELS)
                case _, path if path.startswith("/v1/responses"):
                    raise Refusal(404, "unknown_url", _NO_RESPONSES)
            served = "POST /v1/chat/completions and GET /v1/models"
            raise Refusal(
                404, "unknown_url", f"there is no {request.method} {request.path:.80}, only {served}"
            )
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})


async def _complete(request: web.Request, admission: Admission) -> web.Response:
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        error = admission.chat._overflow(f"a request of over {_MOST_BYTES >> 20} MiB leaves")
        raise admission.refuse(error) from None
    question = read_question(body, admission.chat._settings.template_arguments)
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # as OpenAI's SDKs count them
    answer = await admission.ask(question, body, is_retry=is_retry)
    if not question.streams:
        return web.json_response(answer)
    text = "".join(events(answer, with_usage=question.streams_usage))
    return web.Response(text=text, content_type="text/event-stream")


def _resolved(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, *_, (found, *_) = socket.getaddrinfo(host or "0.0.0.0", 0, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise ValueError(f"an endpoint cannot listen on {host!r}: {error}") from None
    address = ipaddress.ip_address(found)
    if (getattr(address, "ipv4_mapped", None) or address).is_unspecified:
        raise ValueError(
            f"an endpoint listens on one address, and {host!r} means all. Give the one that agents reach"
        )
    return family, str(found)
