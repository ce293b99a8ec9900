"""Where each tensor goes in one worker's model, learnt by tracing the model's own `load_weights`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoal import Error, weights

from . import _layers
from ._tracing import Tracer, tracing

Specs = Mapping[str, tuple[torch.dtype, Iterable[int]]]
Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]

_CAST = (torch.float32, torch.bfloat16, torch.float16)  # by a push


@dataclass(frozen=True)
class LoadPlan:
    """A name that is in neither `in_place` nor `reloaded` is one that this worker does not need."""

    in_place: dict[str, list[weights.Shard]] = field(default_factory=dict)
    """Views of the live parameters."""
    reloaded: list[str] = field(default_factory=list)
    """These come whole, for vLLM's reload of `layers`."""
    layers: list[torch.nn.Module] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The language model's parameters that nothing writes."""

    def require_whole(self) -> None:
        if self.missing:
            others = f" and {len(self.missing) - 1} more" if self.missing[1:] else ""
            raise Error(
                f"the trainer has nothing for the engine's '{self.missing[0]}'{others}. "
                "Start the engine from the checkpoint that the trainer loaded."
            )


@dataclass(eq=False)
class _Slot:
    """One tensor of the model, in the layout that its loader writes."""

    name: str
    meta: Tensor
    live: Tensor | None  # None unless the kernels read it just as it is loaded
    layers: list[torch.nn.Module]  # several if it is tied


def plan_loads(model: Any, specs: Specs, convert: Convert = dict) -> LoadPlan:
    """Changes nothing in the model. `convert` gives the tensors a checkpoint's names and shapes."""
    last = None

    def noting(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        nonlocal last
        for last in tensors:
            yield last, tensors[last]

    with tracing() as tracer, _on_meta(model, tracer) as slots:
        metas = {
            name: tracer.follow(name, torch.empty(tuple(shape), dtype=dtype, device="meta"))
            for name, (dtype, shape) in specs.items()
        }
        try:
            loaded = set(model.load_weights(noting(convert(metas))) or ())
        except Exception as error:
            if isinstance(error, NotImplementedError) or "meta tensor" in str(error):  # it reads elements
                return LoadPlan(reloaded=list(specs), layers=[model])
            reason = str(error).partition(" The available parameters")[0] or repr(error)
            raise Error(f"the engine's {type(model).__name__} cannot load '{last}': {reason}") from error

    reloaded = set().union(*tracer.computed)
    for box, slot, into in tracer.copies:
        dtype = specs[box.key][0]
        if dtype in _CAST and into.dtype.itemsize == 1:
            raise Error(
                f"'{box.key}' is {dtype}, but the engine's quantized checkpoint has it as {into.dtype}. "
                "Serve the unquantized checkpoint with --quantization, or send quantized tensors."
            )
        if slot.live is None or not (dtype == into.dtype or (dtype in _CAST and into.dtype in _CAST)):
            reloaded.add(slot)
    links = [{box.key, slot} for box, slot, _ in tracer.copies]
    written = reloaded.union(*links)
    by_layer: dict[torch.nn.Module, set[Any]] = {}
    for slot in slots:
        for layer in slot.layers:
            by_layer.setdefault(layer, set()).add(slot)
    _spread(reloaded, [*links, *by_layer.values()])  # vLLM reloads a layer as a whole

    in_place: dict[str, list[weights.Shard]] = {}
    places = set()
    for box, slot, into in tracer.copies:
        place = slot, into.storage_offset(), into.shape, into.stride()
        if box.key not in reloaded and place not in places:  # a tied tensor is written once
            places.add(place)
            view = slot.live.as_strided(into.shape, into.stride(), slot.live.storage_offset() + place[1])
            shard = weights.Shard(box.with_input_axes(view), tuple(specs[box.key][1]), box.offset)
            in_place.setdefault(box.key, []).append(shard)

    needed = _layers.needing_weights(model)
    return LoadPlan(
        in_place,
        [name for name in specs if name in reloaded],
        [layer for layer, own in by_layer.items() if own & reloaded],
        [
            slot.name
            for slot in slots
            if isinstance(slot.meta, torch.nn.Parameter) and slot.layers[0] in needed
            if slot not in written and slot not in reloaded and slot.name not in loaded
        ],
    )


def _spread(marked: set[Any], groups: list[set[Any]]) -> None:
    """Until each group is marked wholly or not at all."""
    while touched := [group for group in groups if group & marked and group - marked]:
        marked.update(*touched)


@contextlib.contextmanager
def _on_meta(model: Any, tracer: Tracer) -> Iterator[list[_Slot]]:
    """The model has traced tensors in place of its own, and then again all that it had."""
    slots: dict[int, _Slot] = {}
    saved = [
        (members, dict(members))
        for layer in model.modules()
        for members in (vars(layer), layer._parameters, layer._buffers)
    ]
    try:
        for prefix, layer in model.named_modules():
            for members, name, meta, is_plain in list(_layers.as_loaded(layer)):
                live = members.get(name)
                slot = _Slot(f"{prefix}.{name}".lstrip("."), meta, None if live is None else live.data, [])
                slot = slots.setdefault(id(meta if live is None else live), slot)
                slot.layers.append(layer)
                slot.live = slot.live if is_plain else None
                members[name] = tracer.follow(slot, slot.meta, is_destination=True)
        yield list(slots.values())
        # A loader may keep a tensor, where others copy it.
        own = {id(slot.meta): frozenset([slot]) for slot in slots.values()}
        for members, _ in saved:
            for tensor in filter(torch.is_tensor, members.values()):
                if (keys := tracer.keys_of(tensor)) != (expected := own.get(id(tensor), frozenset())):
                    tracer.computed.append(keys | expected)
    finally:
        for members, before in saved:
            members.clear()
            members.update(before)
