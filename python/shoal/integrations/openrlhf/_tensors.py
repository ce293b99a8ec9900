"""What one DeepSpeed rank holds of a model, under its checkpoint's names and shapes, which vLLM loads."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from shoal import weights

from ..vllm import _checkpoint
from ..vllm._held import Read


def source_of(actor: Any, settings: Any) -> Read:
    import deepspeed

    model = actor.model.module
    tensors = saved_tensors(model)
    if settings.tensor_parallel_size > 1:
        layers = deepspeed.module_inject.layers
        return lambda: gathered(model, tensors, lambda some: layers.GatherReplacedLayerParams(some, model))
    if settings.zero_stage == 3:
        return lambda: (
            partitions(model, tensors) or gathered(model, tensors, deepspeed.zero.GatheredParameters)
        )
    return _checkpoint.Checkpoint(model)


def saved_tensors(model: Any) -> dict[str, Any]:
    """With buffers, since vLLM has some as parameters, such as the bias of DeepSeek's router."""
    saved = model.state_dict(keep_vars=True)
    return {name: one for name, one in (*model.named_parameters(), *model.named_buffers()) if name in saved}


def as_in_checkpoint(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    return _checkpoint.as_in_checkpoint(model, {name: one.data for name, one in parameters.items()})


def partitions(model: Any, parameters: dict[str, Any]) -> dict[str, list[weights.Shard]] | None:
    """This rank's own under ZeRO-3. None if the checkpoint does more to the tensors than rename them."""
    metas = {
        name: torch.empty(getattr(one, "ds_shape", one.shape), device="meta")
        for name, one in parameters.items()
    }
    by_meta = {id(metas[name]): one for name, one in parameters.items()}
    renamed = _checkpoint.as_in_checkpoint(model, dict(metas))
    if not all(id(meta) in by_meta for meta in renamed.values()):
        return None
    return {name: _partition(by_meta[id(meta)]) for name, meta in renamed.items()}


def _partition(parameter: Any) -> list[weights.Shard]:
    """ZeRO-3 flattens each tensor, pads it, and gives each rank an equal run of its elements."""
    if not hasattr(parameter, "ds_tensor"):  # a buffer
        return weights.local_shards(parameter)
    run, shape = parameter.ds_tensor.data, tuple(parameter.ds_shape)
    start = torch.distributed.get_rank(parameter.ds_process_group) * len(run)
    return shards_of_run(run[: max(math.prod(shape) - start, 0)], start, shape)


def shards_of_run(run: torch.Tensor, start: int, shape: Sequence[int]) -> list[weights.Shard]:
    """Elements that follow each other from `start` in a flattened tensor, as few boxes of it."""
    if not shape:
        return [weights.Shard(run.view(()), shape, ())] if len(run) else []
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    shards = []
    while len(run):
        offset = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(at for at, stride in enumerate(strides) if start % stride == 0 and stride <= len(run))
        count = min(len(run) // strides[axis], shape[axis] - offset[axis])
        box, run = run.tensor_split([count * strides[axis]])
        shards.append(weights.Shard(box.view(*[1] * axis, count, *shape[axis + 1 :]), shape, offset))
        start += len(box)
    return shards or [weights.Shard(run.view([0] * len(shape)), shape, [0] * len(shape))]


def gathered(
    model: Any, parameters: dict[str, Any], gather: Callable[[list[Any]], AbstractContextManager[Any]]
) -> Iterator[tuple[str, Any]]:
    """Whole tensors. A block's projections go together, as a checkpoint may fuse them."""
    for _, pairs in itertools.groupby(parameters.items(), lambda pair: pair[0].rsplit(".", 2)[0]):
        block = dict(pairs)
        with contextlib.ExitStack() as whole:
            for parameter in block.values():
                whole.enter_context(gather([parameter]))
            yield from as_in_checkpoint(model, block).items()
