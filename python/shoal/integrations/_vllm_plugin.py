"""Runs in every process of any vLLM that is installed beside Shoal.

It imports no more of Shoal, and changes nothing that vLLM does, until a trainer calls.
"""

import contextlib
import functools
from typing import Any


def register() -> None:
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.engine.core import EngineCoreProc
    except ImportError:  # a vLLM from before weight transfer
        return
    engine = "shoal.integrations.vllm._transfer_engine", "TransferEngine"
    with contextlib.suppress(ValueError):  # vLLM may load its plugins twice, and refuses a name that it has
        WeightTransferEngineFactory.register_engine("shoal", *engine)
        # vLLM's own way to add a route works only if its user lists every plugin in VLLM_PLUGINS.
        AsyncLLM.collective_rpc = _with_shoals_calls(AsyncLLM.collective_rpc)
        EngineCoreProc.shoal_refuse_requests = _refuse_requests


def _with_shoals_calls(stock: Any) -> Any:
    @functools.wraps(stock)
    async def collective_rpc(
        engine: Any, method: Any, timeout: float | None = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (isinstance(method, str) and method.startswith("shoal_")):
            return await stock(engine, method, timeout, args, kwargs)
        from .vllm import _server

        return await _server.answer(engine, method, timeout, args, kwargs)

    return collective_rpc


def _refuse_requests(core: Any, is_torn: bool) -> None:
    from .vllm import _engine_core

    _engine_core.refuse_requests(core, is_torn)
