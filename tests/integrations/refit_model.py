"""The model that the SkyRL and NeMo-RL jobs move. Every process can work out what it should hold."""

import torch
from torch import nn


def model_at(step):
    """In bfloat16 the embedding is larger than a bucket. Five rows do not divide among two ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8200, 1024), nn.LayerNorm(1024), nn.Linear(1024, 5))
    for _ in range(step):
        train(model)
    return model


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model_at(0), mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        parameter.add_(1)


def holds(loaded, step):
    """Whether these pairs are that step's weights in bfloat16, each once and in order."""
    wanted = model_at(step).bfloat16().state_dict()
    return [name for name, _ in loaded] == list(wanted) and all(
        tensor.dtype == torch.bfloat16 and torch.equal(tensor, wanted[name]) for name, tensor in loaded
    )
