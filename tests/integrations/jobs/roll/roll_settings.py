"""The adapter's checks of ROLL's real configuration. Each case changes job.json."""

import asyncio
import functools
import json
import operator
import types
from pathlib import Path

import dacite
import pytest
from roll.pipeline.base_worker import ActorWorker
from roll.pipeline.rlvr.rlvr_config import RLVRConfig

import shoal
from shoal.integrations.roll import SendsWeights, _settings, agentic, rlvr

ENGINE = "actor_infer.strategy_args.strategy_config"
LORA = {"actor_train.model_args.lora_target": "q_proj"}
MEGATRON = {"actor_train.strategy_args.strategy_name": "megatron_train"}

REFUSED = [
    ({"actor_train.worker_cls": None}, "actor_train.worker_cls is roll.pipeline.rlvr.actor_worker.Actor"),
    ({"actor_infer.worker_cls": None}, "actor_infer.worker_cls is roll.pipeline.base_worker.InferWorker"),
    ({"actor_train.strategy_args.strategy_name": "hf_infer"}, "is hf_infer, not fsdp2_train"),
    ({"actor_infer.strategy_args.strategy_name": "sglang"}, "is sglang, not vllm"),
    ({f"{ENGINE}.quantization": "fp8"}, "asks for quantization"),
    ({f"{ENGINE}.hf_overrides": {"quantization_config": {}}}, "asks for quantization"),
    ({f"{ENGINE}.speculative_config": {"method": "mtp"}}, "has a draft model"),
    ({f"{ENGINE}.worker_extension_cls": "roll.third_party.vllm.worker.WorkerV1"}, "WorkerV1, must inherit"),
    (LORA | MEGATRON, "only from fsdp2_train.\n  actor_infer.model_args.lora_target must be set"),
]
ACCEPTED = [
    MEGATRON,
    {f"{ENGINE}.speculative_config": {"method": "ngram"}},
    {f"{ENGINE}.worker_extension_cls": "shoal.integrations.roll._extension.WorkerExtension"},
    *(
        {"actor_train.worker_cls": f"{module.__name__}.{name}"}
        for module in (rlvr, agentic)
        for name in ("ActorWorker", "ActorPGWorker")
    ),
]


def with_changes(changes):
    config = json.loads(Path("job.json").read_text())
    for path, value in changes.items():
        *parents, key = path.split(".")
        functools.reduce(operator.getitem, parents, config)[key] = value
    return dacite.from_dict(RLVRConfig, config)


for changes, reason in REFUSED:
    pipeline = with_changes(changes)
    with pytest.raises(shoal.Error, match=reason):  # before it starts an engine
        asyncio.run(rlvr.InferWorker.initialize(None, pipeline))
    with pytest.raises(shoal.Error, match=reason):
        rlvr.ActorWorker.setup_model_update(types.SimpleNamespace(pipeline_config=pipeline), None, "update")
for changes in ACCEPTED:
    _settings.check(with_changes(changes))
with pytest.raises(TypeError, match="Put SendsWeights first"):
    type("Mine", (ActorWorker, SendsWeights), {})
