"""Syncs as SkyRL's trainer does, to the servers given, and writes what came of each case."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp
import ray
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.backends.skyrl_train.workers.worker import PPORayActorGroup
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.config import SkyRLTrainConfig
from trainer import PolicyOnCpu

from shoal.integrations.skyrl import with_shoal

report, first, second, far = sys.argv[1:]
ray.init()
extension = "shoal.integrations.skyrl.InferenceWorker"
cfg = SkyRLTrainConfig.from_cli_overrides(
    [
        "trainer.placement.colocate_all=false",
        f"generator.inference_engine.engine_init_kwargs.worker_extension_cls={extension}",
    ]
)
assert cfg.generator.inference_engine.engine_init_kwargs == {"worker_extension_cls": extension}
group = PPORayActorGroup(cfg.trainer, 1, 2, ray.remote(num_gpus=1)(with_shoal(PolicyOnCpu)))
ray.get(group.async_init_model())


def client_of(*urls):
    return RemoteInferenceClient(proxy_url=urls[0], server_urls=list(urls), data_parallel_size=1)


def errors_of(method, client):
    """By rank."""
    errors = []
    for call in group.async_run_ray_method("pass_through", method, client, cfg.generator.inference_engine):
        try:
            errors.append(ray.get(call))
        except ray.exceptions.RayTaskError as error:
            errors.append(f"{type(error.cause).__name__}: {error.cause}")
    return errors


async def syncs(client):
    dispatch = WorkerDispatch(cfg, group, inference_engine_client=client)
    dispatch.init_weight_sync_state(client)
    for _ in range(3):
        await dispatch.save_weights_for_sampler()
        ray.get(group.async_run_ray_method("pass_through", "train"))
    replies = await client._call_all_servers("/verdicts")
    await client.teardown()
    return [reply["body"] for reply in replies.values()]


async def error_of_connecting(client, card):
    await client._call_all_servers("/collective_rpc", {"method": "shoal_open"})
    call = {"method": "shoal_connect", "kwargs": {"cards": [card]}}
    try:
        await client._call_all_servers("/collective_rpc", call)
    except aiohttp.ClientResponseError as error:
        return error.message
    finally:
        await client.teardown()


seen = {"syncs": asyncio.run(syncs(client_of(f"{first}/good", f"{second}/good")))}
seen["no card"] = asyncio.run(error_of_connecting(client_of(f"{first}/other"), "no card"))
seen["stock"] = errors_of("init_weight_sync_state", client_of(f"{first}/stock"))
seen["far"] = errors_of("init_weight_sync_state", client_of(f"{first}/near", f"{far}/far"))
client = client_of(f"{first}/beside-full")
assert errors_of("init_weight_sync_state", client) == [None, None]
ray.get(group.async_run_ray_method("pass_through", "run_out_of_memory"))
seen["full"] = errors_of("broadcast_to_inference_engines", client)
for case in "failing", "dying":
    client = client_of(f"{first}/beside-{case}", f"{second}/{case}")
    assert errors_of("init_weight_sync_state", client) == [None, None]
    seen[case] = errors_of("broadcast_to_inference_engines", client)
    if case == "failing":
        seen["after"] = errors_of("broadcast_to_inference_engines", client)
Path(report).write_text(json.dumps(seen))
