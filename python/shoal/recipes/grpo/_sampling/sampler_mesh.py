"""Chooses between vLLM and transformers, and starts the samplers."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import shoal
from shoal.recipes import BadInput
from shoal.recipes._console import say, warn
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._sampling.sampler import TransformersSampler
from shoal.recipes.grpo._sampling.vllm_sampler import VllmSampler
from shoal.rollouts import Sampler

# The user's own values win. Nobody who did not choose vLLM should find it reporting to its makers.
_VLLM_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}


def spawn_samplers(
    cluster: shoal.Cluster,
    start: Pretrained,
    options: Options,
    neighbours: Sequence[shoal.Mesh[Any]],
    settings: dict[str, Any],
) -> shoal.Mesh[Sampler]:
    """`neighbours` are the trainers and then the meshes on their devices. `settings` are for `spawn`."""
    shape = {"dp": options.samplers}
    if options.colocate:
        settings = settings | {"beside": neighbours[0][: options.samplers * options.tensor_parallel]}
    else:
        settings = settings | {"hosts": options.hosts_for(options.samplers)}

    if tries_vllm(options):
        if options.colocate:  # vLLM counts all that is allocated during its start as its own
            for mesh in neighbours:
                mesh.ready()
        variables = {name: os.environ.get(name, value) for name, value in _VLLM_VARIABLES.items()}
        own = settings | {"env": settings["env"] | variables}
        if options.tensor_parallel > 1:
            shape["tp"] = options.tensor_parallel
            own["visible_gpus"] = "all"  # its ranks reach each other's memory
        say("Starting vLLM")
        engines: shoal.Mesh[Any] = cluster.spawn(VllmSampler, shape, name="sampler", **own)(start, options)
        try:
            return engines.ready()
        except (BadInput, shoal.WorkerDied) as error:
            if options.needs_vllm:
                raise
            warn(f"{error}\nSampling with transformers instead.")
    return cluster.spawn(TransformersSampler, shape, name="sampler", **settings)(start, options)


def tries_vllm(options: Options) -> bool:
    is_auto = options.sampler in (None, "auto")
    return options.needs_vllm or (is_auto and options.device == "cuda" and find_spec("vllm") is not None)
