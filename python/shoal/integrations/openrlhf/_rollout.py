"""OpenRLHF names its own extension in the code that makes an engine, so the actor swaps it for Shoal's."""

from typing import Any

import ray
from openrlhf.trainer.ray import vllm_engine

from ..vllm import EXTENSION

_Stock: Any = vllm_engine.RolloutRayActor.__ray_actor_class__


def install() -> None:
    class RolloutRayActor(_Stock):  # type: ignore[misc]
        async def __init__(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
            await super().__init__(*args, **kwargs | {"worker_extension_cls": EXTENSION})

        async def collective_rpc(self, method: str, args: tuple[Any, ...]) -> Any:
            return await self.llm.collective_rpc(method, args=args)

    vllm_engine.RolloutRayActor = ray.remote(RolloutRayActor)
