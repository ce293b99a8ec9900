"""Notes what a Llama's trainers hold after each step, and what its engines sample from, without Shoal.

A shard's hash weighs each element by its place in the whole tensor, so a tensor's hash is its shards' sum.
"""

import collections
import functools
import gc
import json
import os
import re
import socket
import zlib
from pathlib import Path

from after_import import after_import


def install():
    after_import("torch")(_watch_optimizers)
    after_import("vllm.v1.worker.cpu_worker")(_watch_engine)
    after_import("vllm.v1.core.sched.scheduler")(_sample_repeatably)


def record_trainer(parameters):
    """For a trainer whose optimizer has other tensors than its model. Takes (name, tensor) pairs."""
    _record("trainer", ((re.sub(r"_\w+_module\.|_orig_mod\.", "", name), one) for name, one in parameters))


def _record(role, tensors):
    shards = [(name, *_hash(tensor.detach())) for name, tensor in tensors if name != "lm_head.weight"]  # tied
    with Path(os.environ["JOB_NOTES"], f"{role}-{os.getpid()}.jsonl").open("a") as notes:
        notes.write(json.dumps({"host": socket.gethostname(), "shards": shards}) + "\n")


def _hash(tensor):
    import torch

    offsets = [0, 0]
    if hasattr(tensor, "to_local"):
        tensor, offsets = tensor.to_local(), [*tensor.__create_chunk_list__()[0].offsets, 0]
    tensor = tensor.to(getattr(torch, os.environ["JOB_DTYPE"]))
    bits = (tensor if tensor.ndim == 2 else tensor[:, None]).view(getattr(torch, f"int{tensor.itemsize * 8}"))
    rows, columns = ((torch.arange(n) + at + 1) ** 2 * 2654435762 + 1 for n, at in zip(bits.shape, offsets))  # noqa: B905
    sums = torch.cat([(some * columns.int()).sum(1) for some in bits.split(256)])
    return str(offsets[:2]), int((sums * rows).sum())


def _watch_optimizers(torch):
    @functools.cache
    def model_of(optimizer):
        own = {id(one) for group in optimizer.param_groups for one in group["params"]}
        models = (one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module))
        models = (one for one in models if "lm_head" in vars(one).get("_modules", ()))
        return next((one for one in models if own & set(map(id, one.parameters()))), None)

    def after_step(optimizer, *_):
        if model := model_of(optimizer):
            record_trainer(model.named_parameters())

    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(after_step)


def _watch_engine(module):
    stock, seen = module.CPUWorker.execute_model, []

    def execute_model(worker, scheduled, *args, **kwargs):
        if scheduled.scheduled_new_reqs:
            model = worker.get_model()
            glance = [one.data.flatten()[:32].tolist() for one in model.parameters()]
            if repr(glance) not in seen[-1:]:
                seen.append(repr(glance))
                _record("engine", _unfused(model))
        return stock(worker, scheduled, *args, **kwargs)

    module.CPUWorker.execute_model = execute_model


def _unfused(model):
    """Of an engine that has one worker."""
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    for name, tensor in model.named_parameters():
        layer = name.rpartition(".")[0]
        if (kind := layer.rpartition(".")[2]) in fused:
            parts = tensor.split(model.get_submodule(layer).output_sizes)
            yield from zip((name.replace(kind, part) for part in fused[kind]), parts, strict=True)
        else:
            yield name, tensor


def _sample_repeatably(module):
    """Whatever the order of arrival: a prompt's nth request has its own seed, and is computed alone."""
    stock, counts = module.Scheduler.add_request, collections.Counter()

    def add_request(scheduler, request):
        scheduler.max_num_running_reqs = scheduler.max_num_active_reqs = 1
        settings = request.sampling_params
        if settings.seed is None:
            counts[prompt := str(request.prompt_token_ids)] += 1
            settings.seed = zlib.crc32(f"{prompt}{counts[prompt]}".encode())
            vars(settings).pop("sampling_type", None)  # cached
        return stock(scheduler, request)

    module.Scheduler.add_request = add_request
