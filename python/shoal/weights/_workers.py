"""The two ends of a channel, as they run inside workers."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

from .. import _arrays, _core
from .._errors import Error
from .._worker import state
from ._plan import Entry, Inventory

Weights: TypeAlias = Mapping[str, Any]
"""Whole tensors by name: torch's, NumPy's, or anything with DLPack."""

_versions: Counter[str] = Counter()  # by channel


class Incomplete(Error):
    """The last push into this worker failed part way. Its methods raise this until a push completes."""

    __module__ = "shoal.weights"


def refuse_call() -> NoReturn:
    raise Incomplete(
        f"a weight push into this worker failed with {len(state.torn_weights)} tensors unwritten; push again"
    )


def describe(actor: object, getter: Any, writable: bool) -> Inventory:
    weights = _weights_of(actor, getter)
    first_names: dict[str, str] = {}
    inventory = {}
    for name, array in weights.items():
        if writable and _arrays.is_ndarray(array) and not array.flags.writeable:
            raise Error(f"weight '{name}' is read-only, so it cannot be a target")
        place = repr(_arrays.locate(array)) if array.nbytes else name
        inventory[name] = _entry_of(array, first_names.setdefault(place, name))
    return inventory


def give(actor: object, getter: Any, planned: Inventory) -> tuple[dict[str, Any], float]:
    """Returning the tensors snapshots them, so the source may go on at once."""
    started = time.monotonic()
    weights = _as_planned(_weights_of(actor, getter), planned)
    return {name: _arrays.in_host_memory(array) for name, array in weights.items()}, started


def take(
    actor: object, getter: Any, planned: Inventory, channel: str, given: list[tuple[dict[str, Any], float]]
) -> tuple[int, int, float]:
    """Returns the version, the bytes written, and the seconds since the last source began."""
    _versions[channel] += 1
    state.torn_weights.update(planned)
    sources = {name: array for arrays, _ in given for name, array in arrays.items()}
    for name, target in _as_planned(_weights_of(actor, getter), planned).items():
        _write(target, sources[name])
    state.torn_weights.difference_update(planned)
    seconds = time.monotonic() - max(started for _, started in given)
    return _versions[channel], sum(entry.size for entry in planned.values()), seconds


def _weights_of(actor: object, getter: Any) -> dict[str, Any]:
    """Asked for each time, since parameters may have been reallocated."""
    weights = getattr(actor, getter)() if isinstance(getter, str) else getter(actor)
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights map names to tensors, as state_dict() does; this is a {type(weights).__name__}"
        )
    return {name: _as_array(name, value) for name, value in weights.items()}


def _as_array(name: str, value: Any) -> Any:
    if _arrays.is_dense(value):
        return value.detach() if _arrays.is_tensor(value) else value
    if _arrays.is_tensor(value) or _arrays.is_ndarray(value) or not hasattr(value, "__dlpack__"):
        raise TypeError(f"weight '{name}' is a {type(value).__name__}, not a whole, dense tensor")
    import numpy

    return numpy.from_dlpack(value)


def _entry_of(array: Any, tied_to: str) -> Entry:
    return Entry(str(array.dtype).removeprefix("torch."), tuple(array.shape), array.nbytes, tied_to)


def _as_planned(weights: dict[str, Any], planned: Inventory) -> dict[str, Any]:
    for name, entry in planned.items():
        now = _entry_of(weights[name], name) if name in weights else None
        if now is None or not now.matches(entry):
            raise Error(
                f"weight '{name}' was {entry} when the channel was connected, and is now {now or 'missing'}"
            )
    return {name: weights[name] for name in planned}


def _write(target: Any, source: Any) -> None:
    staged = _arrays.in_host_memory(target)
    _core.copy(_arrays.locate(staged), _arrays.locate(source))
    if staged is not target:
        target.copy_(staged)
