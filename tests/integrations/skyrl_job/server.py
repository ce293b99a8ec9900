"""Stands where a vLLM server would, around the real worker extensions. vLLM itself needs CUDA.

The first part of a path names an engine, so that one process can serve each case with a new one.
"""

import asyncio
import functools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import refit_model
import torch
from aiohttp import web
from skyrl.backends.skyrl_train.inference_servers.new_inference_worker_wrap import NewInferenceWorkerWrap

from shoal.integrations.skyrl import InferenceWorker


class Model:
    def __init__(self, case):
        self.case, self.loaded, self.finished = case, [], []

    def load_weights(self, weights):
        if self.case == "failing":
            raise ValueError("no room for these weights")
        if self.case == "dying":
            os._exit(1)
        self.loaded += weights

    def finish(self, config):
        self.finished.append(self.loaded)
        self.loaded = []


@functools.cache
def worker_of(case):
    worker = NewInferenceWorkerWrap() if case == "stock" else InferenceWorker()
    worker.model_runner = SimpleNamespace(model=Model(case))
    worker.device, worker.vllm_config, worker.model_config = torch.device("cpu"), None, None
    return worker


async def handle(request):
    worker, endpoint = worker_of(request.match_info["case"]), request.match_info["endpoint"]
    if endpoint == "collective_rpc":
        call = await request.json()
        try:
            result = await asyncio.to_thread(getattr(worker, call["method"]), **call.get("kwargs", {}))
        except Exception as error:
            return web.json_response({"error": {"message": str(error)}}, status=500)
        return web.json_response({"results": [result]})
    if endpoint == "verdicts":
        syncs = worker.model_runner.model.finished
        return web.json_response([refit_model.holds(loaded, step) for step, loaded in enumerate(syncs)])
    return web.json_response({"world_size": 1} if endpoint == "get_world_size" else {})


vllm = mock.MagicMock(finalize_layerwise_reload=Model.finish)
sys.modules["vllm.config"] = sys.modules["vllm.model_executor.model_loader.reload"] = vllm
app = web.Application()
app.router.add_route("*", "/{case}/{endpoint}", handle)
web.run_app(app, host=sys.argv[1], port=int(sys.argv[2]), print=lambda _: print("up", flush=True))
