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
        f"the last weight push into this worker failed, so '{min(state.torn_weights)}' and the rest may be "
        "half written. Push again."
    )


def describe(actor: object, getter: Any, writable: bool) -> Inventory:
    weights = _weights_of(actor, getter)
    first_names: dict[str, str] = {}
    inventory = {}
    for name, array in weights.items():
        if writable:
            _check_writable(name, array)
        inventory[name] = _entry_of(array, first_names.setdefault(_place_of(name, array), name))
    return inventory


def give(actor: object, getter: Any, planned: Inventory) -> tuple[dict[str, Any], float]:
    """Returning the tensors snapshots them, so the source may go on at once."""
    if state.torn_weights:
        refuse_call()
    started = time.monotonic()
    weights = _as_planned(_weights_of(actor, getter), planned)
    return {name: _arrays.in_host_memory(array) for name, array in weights.items()}, started


def take(
    actor: object, getter: Any, planned: Inventory, channel: str, given: list[tuple[dict[str, Any], float]]
) -> tuple[int, int, float]:
    """Returns the version, the bytes written, and the seconds since the last source began."""
    _versions[channel] += 1
    # Torn even if nothing gets written here, since other ranks may have the new version by then.
    torn = state.torn_weights
    torn.update(planned)
    weights = _weights_of(actor, getter)
    torn.difference_update(planned.keys() - weights.keys())  # no later push could mend these
    torn.update(weights)
    sources = {name: array for arrays, _ in given for name, array in arrays.items()}
    for name, target in _targets_among(weights, planned).items():
        _write(target, sources[name])
    torn.difference_update(weights)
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
    if _arrays.is_strided(value):
        if _arrays.is_freed(value):
            raise Error(f"the storage of weight '{name}' has been freed; load it back first")
        return _arrays.bare(value)
    if _arrays.is_dense(value):
        return value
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


def _targets_among(weights: dict[str, Any], planned: Inventory) -> dict[str, Any]:
    targets = _as_planned(weights, planned)
    places = {_place_of(name, array) for name, array in targets.items()}
    for name, array in weights.items():
        _check_writable(name, array)
        if name not in targets and _place_of(name, array) not in places:
            raise Error(f"weight '{name}' is new, or no longer tied, since the channel was connected")
    return targets


def _place_of(name: str, array: Any) -> str:
    """Equal for tensors that are tied."""
    return repr(_arrays.locate(array)) if array.nbytes else name


def _check_writable(name: str, array: Any) -> None:
    if _arrays.is_ndarray(array) and not array.flags.writeable:
        raise Error(f"weight '{name}' is read-only, so it cannot be a target")


def _write(target: Any, source: Any) -> None:
    staged = _arrays.in_host_memory(target)
    _core.copy(_arrays.locate(staged), _arrays.locate(source))
    if staged is not target:
        target.copy_(staged)
