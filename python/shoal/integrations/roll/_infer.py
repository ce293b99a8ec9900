"""The Ray actor that holds one vLLM engine."""

from typing import Any

from roll.distributed.scheduler.decorator import Dispatch, register
from roll.pipeline import base_worker

from .._interface import require
from ..vllm import _adapters
from . import _settings

_EXTENSION = f"{__package__}._extension.WorkerExtension"
_INTERFACE = {
    "roll.distributed.executor.worker:Worker.setup_model_update": [],
    "roll.pipeline.base_worker:InferWorker.initialize": ["pipeline_config"],
    "roll.pipeline.base_worker:InferWorker.process_weights_after_loading": [],
    "roll.third_party.vllm.async_llm:CustomAsyncLLM.collective_rpc": ["method", "args"],
    "roll.third_party.vllm.worker:WorkerBase.reload_model": [],
}


class InferWorker(base_worker.InferWorker):  # type: ignore[misc]
    """In place of `actor_infer`'s default."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    async def initialize(self, pipeline_config: Any) -> None:
        _settings.check(pipeline_config)
        require("ROLL", _INTERFACE)
        self.worker_config.strategy_args.strategy_config.setdefault("worker_extension_cls", _EXTENSION)
        await super().initialize(pipeline_config)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, clear_cache=False)  # type: ignore[untyped-decorator]
    async def process_weights_after_loading(self) -> None:
        """A push has done that, and a second pass would repack what is packed."""

    async def shoal_call(self, method: str, args: tuple[Any, ...] = ()) -> Any:
        return await self.strategy.model.collective_rpc(method, args=args)

    async def shoal_serve_adapter(self, name: str) -> None:
        """ROLL gives each request the first adapter that the engine has loaded."""
        request = _adapters.request(name, load_inplace=True)
        await self.strategy.model.engine_core.add_lora_async(request)  # ROLL's own add_lora takes no request
