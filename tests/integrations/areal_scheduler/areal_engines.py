"""Engines for AReaL's controllers to drive. AReaL's workers import them by name."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import tempfile
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import requests
import torch
import torch.distributed as dist
from areal.api import InferenceEngine, LocalInfServerInfo
from areal.engine.fsdp_engine import FSDPLMEngine
from areal.engine.vllm_remote import RemotevLLMEngine
from areal.infra.rpc import rtensor
from areal.utils import seeding

# AReaL's trainers import these with their engines. They report to services, and the tests use none of them.
for name in ("datasets", "swanlab", "trackio", "wandb", "tensorboardX"):
    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))


class Trainer(FSDPLMEngine):
    """AReaL's own engine, with methods that show what reached it."""

    def tag(self, batch, factor=1):
        """Every rank of a group adds its copy of the rows, so none may have missed them."""
        results = []
        for item in batch:
            total = item["input_ids"] * factor
            dist.all_reduce(total, group=self.context_and_model_parallel_group)
            results.append({**item, "input_ids": total, "group": self.data_parallel_rank})
        return results

    def about(self):
        return {
            "pid": os.getpid(),
            "seed": seeding.get_seed(),
            **rtensor.storage_stats(),
            "env": {**os.environ},
        }

    def fail(self):
        raise KeyError("no such row")

    def die(self):
        dist.barrier()
        if self.rank == 0:
            raise ConnectionResetError
        signal.setitimer(signal.ITIMER_REAL, 0.1 if self.rank == 1 else 0)
        threading.Event().wait()

    def wait_for(self, path):
        with open(path) as pipe:
            return pipe.read()

    def later(self, value):
        future = concurrent.futures.Future()
        threading.Timer(0.01, future.set_result, [value]).start()
        return future


class Sampler(InferenceEngine):
    """Takes the place of a GPU's inference server: a prompt n gets n tokens."""

    def __init__(self, config):
        self.prompts = {}

    def launch_server(self, server_args):
        return LocalInfServerInfo("127.0.0.1", 0, None)

    def initialize(self, *args, **kwargs):
        pass

    @property
    def initialized(self):
        return True

    def submit(self, data, task_id, callback_addr, **options):
        self.prompts[task_id] = data["n"]
        requests.post(callback_addr, json={"task_id": task_id}).raise_for_status()
        return task_id

    def wait_for_task(self, task_id, **options):
        return trajectory(self.prompts.pop(task_id))

    def destroy(self):
        pass


class Served(RemotevLLMEngine):
    """AReaL's own engine, with a file server for vLLM's."""

    def __init__(self, config):
        super().__init__(config)
        self._engine.backend.launch_server = serve_files


def serve_files(options):
    folder = Path(tempfile.mkdtemp())
    command = [sys.executable, "-m", "http.server", str(options["port"]), f"--bind={options['host']}"]
    server = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
    for name in "pid", "health":
        (folder / name).write_text(str(server.pid))
    return server


def trajectory(length):
    ones = torch.ones(1, length, dtype=torch.bool)
    return {"input_ids": torch.arange(length)[None] % 32, "attention_mask": ones, "loss_mask": ones.clone()}
