"""Where the running method is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal._errors import Error

from . import state


@dataclass(frozen=True)
class Context:
    """Describes the whole mesh, also when a slice of it was called."""

    mesh: str
    rank: int
    size: int
    coords: Mapping[str, int]
    shape: Mapping[str, int]
    host: str
    gpus: Sequence[str]
    """Those given to this worker, as its mask names them."""
    padding: int
    """How many of this call's last rows are padding."""


def context() -> Context:
    """For use inside a worker."""
    if (place := state.acting().place) is None:
        raise Error("shoal.context() describes a worker, and this process is not one")
    copies: dict[str, Any] = {key: dict(place[key]) for key in ("coords", "shape")}
    return Context(**place | copies, padding=state.padding_of_task.get(state.padding))
