"""The recipe's trainer against a real vLLM, on episodes of several turns. The argument names a case."""

import contextlib
import dataclasses
import sys
from pathlib import Path

from vllm_server_sampler import PROCESSED, serve

import shoal
from shoal import rollouts
from shoal.integrations import vllm
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._sampling.vllm_sampler import VllmSampler

sys.path.append(str(Path(__file__).parents[1]))
from recipes.ratio import OPTIONS, Watched, check_ratio
from rollouts.scripted import save_chat_model


class Pushing(Watched):
    def push(self, url):
        with vllm.connect(self.model, url) as engines:
            engines.push()


def whole(cluster, start):
    samplers = cluster.spawn(VllmSampler)(start, OPTIONS).pool()
    for top_p in 1, 0.8:
        check_ratio(cluster.spawn(Watched), start, samplers, top_p=top_p)


def adapters(cluster, start):
    samplers = cluster.spawn(VllmSampler)(start, dataclasses.replace(OPTIONS, lora=4)).pool()
    check_ratio(cluster.spawn(Watched), start, samplers, lora=4, top_p=0.8)


def server(cluster, start):
    def connect(trainer, _):
        return lambda: trainer.one(Pushing.push)(url).result()

    with contextlib.ExitStack() as servers:
        url, _ = serve(servers, 8001, PROCESSED)
        samplers = cluster.spawn(rollouts.ServerSampler)(url, min_version=0).pool()
        check_ratio(cluster.spawn(Pushing), start, samplers, connect, top_p=0.8)


if __name__ == "__main__":
    model = save_chat_model(Path("model").resolve(), width=64)  # the narrowest heads that vLLM takes
    with shoal.start() as running:
        globals()[sys.argv[1]](running, Pretrained("tiny", model))
