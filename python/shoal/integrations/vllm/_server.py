"""A server's part of a push. It runs in vLLM's API process, so it reaches its end even if the trainer dies.

`engine` is the server's `AsyncLLM`.
"""

from __future__ import annotations

import asyncio
import functools
from http import HTTPStatus
from typing import Any

from vllm import exceptions

from shoal import Error

from ._clients import STALE_CACHE, Status, has_mixed_versions
from ._worker_state import TORN

Replies = list[dict[str, Any]]


async def answer(engine: Any, method: str, timeout: float | None, args: Any, kwargs: Any) -> Replies:
    """In place of `collective_rpc`."""
    if method == "shoal_can_push":
        return [{"value": True}]
    if method == "shoal_push":
        return await asyncio.shield(_push_in_turn(engine, *args))
    return await _on_workers(engine, method, *args, timeout=timeout, kwargs=kwargs)


async def _push_in_turn(engine: Any, *args: Any) -> Replies:
    """The model and each adapter may have a trainer of their own."""
    async with vars(engine).setdefault("_shoal_turn", asyncio.Lock()):
        return await _push(engine, *args)


async def _push(engine: Any, connection: str, timeout: float | None) -> Replies:
    """A server that its owner has paused, or put to sleep, stays so."""
    is_held = (await _status(engine, "shoal_status", connection))[0]["is_held"]
    if not await engine.is_paused():
        is_held = True
        await _on_workers(engine, "shoal_hold", True)
    try:
        await engine.pause_generation(mode="keep", clear_cache=True)
        await _refuse_requests(engine, False)  # they can wait for this push
        replies = await _on_workers(engine, "shoal_receive", connection, timeout)
        if not any("failure" in reply for reply in replies):
            # Its owner, or another adapter's trainer, may have resumed it between the pause and the load.
            has_connector = engine.vllm_config.kv_transfer_config is not None  # 0.19 fails without one
            if not await engine.reset_prefix_cache(
                reset_running_requests=True, reset_connector=has_connector
            ):
                raise Error(STALE_CACHE)
            if hasattr(engine, "update_weight_version"):
                await engine.update_weight_version(str(replies[0]["value"]["version"]))
        return replies
    finally:
        await _resume_or_refuse(engine, connection, is_held)


async def _resume_or_refuse(engine: Any, connection: str, is_held: bool) -> None:
    status = await _status(engine, "shoal_status", connection)
    if has_mixed_versions(status):
        status = await _status(engine, "shoal_mark_torn", connection)
    if any(worker["is_torn"] for worker in status):
        await _refuse_requests(engine, True)
    elif is_held and not any(worker["sleeping"] for worker in status):
        await engine.resume_generation()
        await _on_workers(engine, "shoal_hold", False)


async def _status(engine: Any, method: str, connection: str) -> Status:
    return [reply["value"] for reply in await _on_workers(engine, method, connection)]


async def _refuse_requests(engine: Any, is_torn: bool) -> None:
    """The cores fail every API process's requests, but in vLLM 0.29 they cannot say why. This process can."""
    vars(engine).pop("add_request", None)
    if is_torn:
        engine.add_request = functools.partial(_add_unless_torn, engine)
        engine.output_processor.propagate_error(_unavailable())
    await _on_cores(engine, "shoal_refuse_requests", is_torn)


async def _add_unless_torn(engine: Any, *args: Any, **kwargs: Any) -> Any:
    """It asks, since another API process may have taken the next push."""
    if any(worker["is_torn"] for worker in await _status(engine, "shoal_status", "")):
        raise _unavailable()
    vars(engine).pop("add_request", None)
    return await engine.add_request(*args, **kwargs)


def _unavailable() -> Any:
    if not hasattr(exceptions, "GracefulHTTPError"):  # in what frameworks pin
        return Error(TORN)
    return exceptions.GracefulHTTPError(TORN, HTTPStatus.SERVICE_UNAVAILABLE)


async def _on_workers(
    engine: Any, method: str, *args: Any, timeout: float | None = None, kwargs: Any = None
) -> Replies:
    by_core = await _on_cores(engine, "collective_rpc", method, timeout, args, kwargs)
    return [reply for replies in by_core for reply in replies]


async def _on_cores(engine: Any, method: str, *args: Any) -> list[Any]:
    """Each data-parallel replica has a core. vLLM's own call gives only the first one's result."""
    client = engine.engine_core
    calls = [client._call_utility_async(method, *args, engine=core) for core in client.core_engines]
    return await asyncio.gather(*calls)
