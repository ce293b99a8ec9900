"""The settings of a ROLL pipeline that the adapter cannot honour."""

import pkgutil
from collections.abc import Iterator
from typing import Any

from shoal import Error

from .._drafts import has_draft_model
from ..vllm import WorkerExtension

_ENGINE = "actor_infer.strategy_args.strategy_config"


def check(pipeline: Any) -> None:
    """Raises one error that names them all."""
    problems = [*_of_trainer(pipeline.actor_train), *_of_engine(pipeline.actor_infer)]
    if has_lora(pipeline.actor_train) and not has_lora(pipeline.actor_infer):
        problems.append("actor_infer.model_args.lora_target must be set, since actor_train's is.")
    if (
        has_lora(pipeline.actor_train)
        and (pipeline.actor_infer.strategy_args.strategy_config or {}).get("sleep_level") == 2
    ):
        problems.append(f"{_ENGINE}.sleep_level is 2, which discards the base that an adapter needs.")
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise Error(f"Shoal cannot move this pipeline's weights:{lines}\nSee docs/roll.md.")


def has_lora(role: Any) -> bool:
    return role.model_args.lora_target is not None


def _of_trainer(role: Any) -> Iterator[str]:
    if not hasattr(_class(role.worker_cls), "_shoal_sends_weights"):
        yield (
            f"actor_train.worker_cls is {role.worker_cls}, which does not send them. Take the ActorWorker of "
            "shoal.integrations.roll.rlvr or .agentic, or put SendsWeights first among your class's bases."
        )
    strategy = role.strategy_args.strategy_name
    if strategy not in ("fsdp2_train", "megatron_train"):
        yield f"actor_train.strategy_args.strategy_name is {strategy}, not fsdp2_train or megatron_train."
    if strategy == "megatron_train" and has_lora(role):
        yield "actor_train.model_args.lora_target is set, and adapters are sent only from fsdp2_train."


def _of_engine(role: Any) -> Iterator[str]:
    if not hasattr(_class(role.worker_cls), "shoal_call"):
        yield (
            f"actor_infer.worker_cls is {role.worker_cls}, which does not receive them. Take the InferWorker "
            "of shoal.integrations.roll.rlvr or .agentic, or a subclass."
        )
    if (strategy := role.strategy_args.strategy_name) != "vllm":
        yield f"actor_infer.strategy_args.strategy_name is {strategy}, not vllm."
        return
    config = role.strategy_args.strategy_config
    if config.get("quantization") or "quantization_config" in (config.get("hf_overrides") or {}):
        yield f"{_ENGINE} asks for quantization, which ROLL does in loaders of its own."
    if has_draft_model(config.get("speculative_config")):
        yield f"{_ENGINE}.speculative_config has a draft model, which would not be updated."
    if (own := config.get("worker_extension_cls")) and not issubclass(_class(own), WorkerExtension):
        yield f"{_ENGINE}.worker_extension_cls, {own}, must inherit shoal.integrations.vllm.WorkerExtension."


def _class(given: Any) -> Any:
    return pkgutil.resolve_name(given) if isinstance(given, str) else given
