"""Where each tensor goes in one worker's model, learnt by tracing the model's own `load_weights`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoal import Error, weights

from . import _layers
from ._tracing import Box, Tracer, coverage, tracing
from ._worker_state import Writes

Specs = Mapping[str, tuple[torch.dtype, Iterable[int]]]
Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]

_CAST = (torch.float32, torch.bfloat16, torch.float16)  # by a push
_ALWAYS_LOADED = ("weight", "weight_packed", "bias")  # unlike scales, which a layer may compute


@dataclass(frozen=True)
class LoadPlan:
    """A name that is in neither `in_place` nor `reloaded` is one that this worker does not need."""

    in_place: dict[str, list[weights.Shard]] = field(default_factory=dict)
    """Views of the live parameters."""
    padding: list[tuple[Tensor, float]] = field(default_factory=list)
    """More views, each with its constant. A deep sleep loses those."""
    reloaded: list[str] = field(default_factory=list)
    """These come whole, for vLLM's reload of `layers`."""
    layers: list[torch.nn.Module] = field(default_factory=list)
    writes: Writes = field(default_factory=Writes)
    """In either way."""
    partial: list[str] = field(default_factory=list)
    """The parameters of `layers` that get only some of their elements, or none."""
    missing: list[str] = field(default_factory=list)
    """The language model's parameters that nothing writes."""

    def finish(self, model: Any, model_config: Any, whole: Iterable[tuple[str, Tensor]] | None) -> None:
        """Does all but the writes in place, which come before it or as `whole` is read."""
        for part, value in self.padding:
            part.fill_(value)
        _layers.reload(model, model_config, self.layers, whole)

    def require_whole_reloads(self) -> None:
        """vLLM reloads a layer into new memory, so what a push leaves out of one would be lost."""
        if self.partial:
            raise Error(
                f"the sender lacks some or all of the engine's '{self.partial[0]}', but has another part of "
                "that layer, which vLLM reloads as a whole. Send all of the layer's tensors, or none."
            )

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

    def view(self, like: Tensor) -> Tensor:
        """The part of `live` that `like` is of `meta`."""
        assert self.live is not None
        return self.live.as_strided(
            like.shape, like.stride(), self.live.storage_offset() + like.storage_offset()
        )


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
                writes = Writes(dict.fromkeys(specs, frozenset(slot.name for slot in slots)))
                return LoadPlan(reloaded=list(specs), layers=[model], writes=writes)
            reason = str(error).partition(" The available parameters")[0] or repr(error)
            raise Error(f"the engine's {type(model).__name__} cannot load '{last}': {reason}") from error

    slots_of: dict[torch.nn.Module, set[Any]] = {}
    for slot in slots:
        for layer in slot.layers:
            slots_of.setdefault(layer, set()).add(slot)
    links = [{box.key, place.key} for box, place, _ in tracer.copies]
    reloaded = _not_plain(tracer, specs)
    _spread(reloaded, [*links, *slots_of.values()])  # vLLM reloads a layer as a whole
    written, needed = reloaded.union(*links), _layers.needing_weights(model)
    layers, shares = [layer for layer, own in slots_of.items() if own & reloaded], _shares(tracer, slots)
    return LoadPlan(
        in_place=_shards(tracer, specs, reloaded),
        padding=[(at.key.view(part), value) for at, part, value in tracer.fills if at.key not in reloaded],
        reloaded=[name for name in specs if name in reloaded],
        layers=layers,
        writes=Writes(
            _destinations([*links, *tracer.computed], specs),
            frozenset(slot.name for slot, share in shares.items() if share == 1),
        ),
        partial=sorted(name for one in layers if one in needed for name in _partial(slots_of[one], shares)),
        missing=[
            slot.name
            for slot in slots
            if isinstance(slot.meta, torch.nn.Parameter) and slot.layers[0] in needed
            if slot not in written and slot.name not in loaded
        ],
    )


def _not_plain(tracer: Tracer, specs: Specs) -> set[Any]:
    """The names and slots for which a copy into the live tensor is not all that loading does."""
    found = set().union(*tracer.computed)
    for box, place, into in tracer.copies:
        dtype = specs[box.key][0]
        if dtype in _CAST and into.dtype.itemsize == 1:
            raise Error(
                f"'{box.key}' is {dtype}, but the engine's quantized checkpoint has it as {into.dtype}. "
                "Serve the unquantized checkpoint with --quantization, or send quantized tensors."
            )
        if place.key.live is None or not (dtype == into.dtype or (dtype in _CAST and into.dtype in _CAST)):
            found.add(place.key)
    for filled, _, _ in tracer.fills:
        if filled.key.live is None or any(filled.overlaps(place) for _, place, _ in tracer.copies):
            found.add(filled.key)
    return found


def _destinations(groups: Iterable[Set[Any]], specs: Specs) -> dict[str, frozenset[str]]:
    """The slots that each name shares an operation with."""
    found: dict[str, frozenset[str]] = {}
    for group in groups:
        into = {key.name for key in group if isinstance(key, _Slot)}
        for name in filter(specs.__contains__, group):
            found[name] = found.get(name, frozenset()) | into
    return found


def _shares(tracer: Tracer, slots: list[_Slot]) -> dict[_Slot, float]:
    """How much is loaded of each slot, as `coverage` counts. That is not known of those that are computed."""
    computed = set().union(*tracer.computed)
    places: dict[_Slot, list[Box]] = {slot: [] for slot in slots}
    for _, place, _ in tracer.copies:
        places[place.key].append(place)
    for filled, _, _ in tracer.fills:
        if not any(map(filled.overlaps, places[filled.key])):
            places[filled.key].append(filled)
    return {slot: coverage(slot.meta.shape, places[slot]) for slot in slots if slot not in computed}


def _partial(layer: set[_Slot], shares: dict[_Slot, float]) -> Iterator[str]:
    """Experts may have padding that nothing loads, but one that lacks its gate or up has half at most."""
    has_experts = any(slot.meta.ndim == 3 for slot in layer)
    for slot in layer:
        share = shares.get(slot, 1)
        if slot.name.endswith(_ALWAYS_LOADED) and (share <= 0.5 if has_experts else share < 1):
            yield slot.name


def _shards(tracer: Tracer, specs: Specs, reloaded: set[Any]) -> dict[str, list[weights.Shard]]:
    shards: dict[str, list[weights.Shard]] = {}
    lasts = {place: (box, into) for box, place, into in tracer.copies}  # a tied tensor is written once
    for place, (box, into) in lasts.items():
        if box.key not in reloaded:
            view = box.with_input_axes(place.key.view(into))
            shards.setdefault(box.key, []).append(weights.Shard(view, tuple(specs[box.key][1]), box.offset))
    return shards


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
