"""One policy worker without Ray, beside two servers, of which only the first has the extension.

Prints how each case ended.
"""

import asyncio
import functools
import json
import sys
import types

import ray
import transformers
import witness
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.backends.skyrl_train.weight_sync.sources import FsdpWeightSource
from skyrl.backends.skyrl_train.workers.worker import Worker
from skyrl.train.config import SkyRLTrainConfig

from shoal import Error
from shoal.integrations.skyrl import with_shoal

checkpoint, extended, stock = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)


class Gathering(Worker):
    """Like Megatron's worker, it has only a source of whole tensors."""

    def _build_weight_source(self, dtype, backend):
        return FsdpWeightSource(model, dtype)


class Stubborn:
    """An experiment whose trainer ignores the policy worker that it is given."""

    def __init__(self, cfg):
        self.policy_model = types.SimpleNamespace(ray_actor_type=ray.remote(Gathering))

    def get_trainer(self):
        return self

    def build_models(self, PolicyWorker, CriticWorker, RefWorker):
        pass


def config(changes=()):
    cfg = SkyRLTrainConfig.from_cli_overrides([])
    for path, value in dict(changes).items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, cfg), name, value)
    return cfg


async def train(url, changes=()):
    cfg = config({"trainer.strategy": "megatron", **dict(changes)})
    place = {"world_size": 1, "rank": 0, "local_rank": 0, "master_addr": "127.0.0.1", "master_port": None}
    worker = with_shoal(Gathering)(cfg.trainer, **place, sequence_parallel_size=1)
    worker.init_worker_process_group()
    client = RemoteInferenceClient(url, [url], data_parallel_size=1, model_name=checkpoint)
    await worker.init_weight_sync_state(client, cfg.generator.inference_engine)
    for step in range(3):
        if step:
            for parameter in model.parameters():
                parameter.data += 0.01
            witness.record_trainer(model.named_parameters())
        await worker._sync_weights_to_inference_engines(client, cfg.generator.inference_engine)
        request = {"model": checkpoint, "prompt": "Hello", "max_tokens": 1}
        await client._call_all_servers("/v1/completions", request)


def outcome(case):
    try:
        return case()
    except (Error, TypeError) as error:
        return str(error)


REFUSED = {
    "generator.inference_engine.weight_sync_backend": "delta",
    "generator.inference_engine.fp8_weight_sync_mode": "blockwise",
    "generator.inference_engine.speculative_config": {"method": "mtp"},
    "trainer.policy.model.lora.sync_mode": "memory",
}
cases = {
    "gathered": lambda: asyncio.run(train(extended)),
    "no extension": lambda: asyncio.run(train(stock)),
    "actor": lambda: with_shoal(ray.remote(Gathering)),
    "own worker": lambda: (
        with_shoal(Stubborn)(config()).get_trainer().build_models(ray.remote(Gathering), 0, 0)
    ),
    **{path: lambda path=path: asyncio.run(train(extended, {path: REFUSED[path]})) for path in REFUSED},
}
print("outcomes:", json.dumps({name: outcome(case) for name, case in cases.items()}))
