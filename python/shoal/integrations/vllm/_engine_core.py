"""Fails requests to a half-written model in vLLM's engine core, which those of all API processes reach."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from vllm.logger import init_logger
from vllm.v1 import engine
from vllm.v1.request import RequestStatus

from ._worker_state import TORN

_log = init_logger("vllm.shoal")


def refuse_requests(core: Any, is_torn: bool) -> None:
    """Those that it holds, and new ones until it is called again."""
    vars(core).pop("add_request", None)
    if is_torn:
        _log.error("Every request will fail: %s", TORN)
        core.add_request = functools.partial(_refuse, core)
        _fail(core, core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED))


def _refuse(core: Any, request: Any, wave: int = 0) -> None:
    if request.kv_transfer_params:  # as vLLM does, so that its connector frees the blocks held elsewhere
        request.abort_immediately = True
        type(core).add_request(core, request, wave)
    _fail(core, [request])


def _fail(core: Any, requests: Iterable[Any]) -> None:
    why = {}
    if hasattr(engine, "RequestError"):  # in 0.29, a core's outputs have no place for an error's text
        why["error"] = engine.RequestError(code="half_written", message=TORN, retryable=True)
    for one in requests:
        core._send_finish_outputs_to_client(
            [one.request_id], one.client_index, engine.FinishReason.ERROR, **why
        )
