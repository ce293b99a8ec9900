"""What a trainer's rank holds of its model, under the names and shapes that vLLM loads."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor

from shoal import Error, weights

from .._interface import require
from ._load_plan import Convert
from ._tracing import Box, tracing


def unwrapped(model: Any) -> Any:
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:  # compiled
            model = model._orig_mod
        else:
            return model


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def tensors_of(model: Any) -> dict[str, Tensor]:
    """A tied tensor has only its first name, as in a checkpoint."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor):
            firsts.setdefault(id(tensor), (name.replace("_orig_mod.", ""), tensor))
    return {name: tensor.detach() for name, tensor in firsts.values()}


def as_in_checkpoint(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames, fuses or splits the tensors of some models as it loads them."""
    require("transformers", {"transformers.core_model_loading:revert_weight_conversion": []})
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


class Checkpoint:
    """Views of this rank's own shards. Only a tensor that the checkpoint joins or reorders is gathered."""

    def __init__(self, model: Any, convert: Convert | None = None) -> None:
        """`convert` takes the place of transformers' own conversion."""
        self._model, self._convert = model, convert or functools.partial(as_in_checkpoint, model)
        held = tensors_of(model)
        self._shapes = {name: tensor.shape for name, tensor in held.items()}
        with tracing() as tracer:
            metas = {
                name: tracer.follow(name, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                for name, tensor in held.items()
            }
            converted = self._convert(dict(metas))
        self._boxes: dict[str, Box | str | None] = {}  # a name for all of that tensor; None to gather
        gathered: set[str] = set()
        for name, tensor in converted.items():
            box = tracer.box_of(tensor)
            if box and tensor is metas[box.key]:
                self._boxes[name] = box.key
            elif box:
                self._boxes[name] = box
            else:
                self._boxes[name] = None
                gathered |= tracer.keys_of(tensor)
        self.gathered = sorted(gathered)  # every rank's collectives come in one order

    def __call__(self) -> weights.Weights:
        held = tensors_of(self._model)
        if changed := {name: one.shape for name, one in held.items()}.items() ^ self._shapes.items():
            raise Error(f"weight '{min(changed)[0]}' is new, gone or resized since connect(); connect again")
        whole = {name: _whole(held[name]) for name in self.gathered}
        made = self._convert(whole) if whole else {}
        return {
            name: made[name]
            if box is None
            else held[box]
            if isinstance(box, str)
            else _cut(held[box.key], box)
            for name, box in self._boxes.items()
        }


def _whole(tensor: Any) -> Any:
    """An offloaded shard goes back to its device first, since NCCL gathers nothing from the host."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def _cut(tensor: Any, box: Box) -> list[weights.Shard]:
    """This rank's parts of `box`. Else an empty one, so that all ranks list all names in one order."""
    shape = [1 if axis is None else box.extent[axis] for axis in box.axes]
    parts = [part for shard in weights.local_shards(tensor) if (part := _overlap(shard, box, shape))]
    local = tensor.to_local() if is_sharded(tensor) else tensor
    return parts or [weights.Shard(local.new_empty([0] * len(shape)), shape, [0] * len(shape))]


def _overlap(shard: weights.Shard, box: Box, shape: list[int]) -> weights.Shard | None:
    local, origin = shard.tensor, shard.offset
    starts = [max(pair) for pair in zip(origin, box.offset, strict=True)]
    for axis, start in enumerate(starts):
        end = min(origin[axis] + local.size(axis), box.offset[axis] + box.extent[axis])
        if end <= start:
            return None
        local = local.narrow(axis, start - origin[axis], end - start)
    offset = [0 if axis is None else starts[axis] - box.offset[axis] for axis in box.axes]
    return weights.Shard(box.with_view_axes(local), shape, offset)


def check_adapter_name(model: Any, adapter: str | None) -> None:
    has_adapter = bool(getattr(model, "peft_config", None))
    if has_adapter and not adapter:
        raise ValueError(
            "this model has a PEFT adapter, which is pushed alone: give adapter='NAME', and ask for that "
            "name in each request"
        )
    if adapter is not None and not has_adapter:
        raise ValueError(f"adapter={adapter!r} needs a PEFT model, but this is a {type(model).__name__}")


def adapter_config(model: Any) -> str:
    """As PEFT saves it."""
    config = model.peft_config[_active_adapter(model)]
    if config.peft_type != "LORA":
        raise Error(f"vLLM takes LoRA adapters, not {config.peft_type}. Merge this one into its base")
    return json.dumps(config.to_dict(), default=sorted)


def adapter_tensors(model: Any) -> weights.Weights:
    import peft

    name = _active_adapter(model)
    return dict(peft.get_peft_model_state_dict(model, tensors_of(model), name, save_embedding_layers=False))


def _active_adapter(model: Any) -> str:
    active = model.active_adapters
    names = active() if callable(active) else active  # transformers' own add_adapter makes it a method
    if len(names) != 1:
        raise Error(f"vLLM applies one adapter to a request, but {names} are active")
    return str(names[0])
