"""Shoal's weight channel as a Ray tensor transport. See docs/ray-transport.md."""

import contextlib

from .._versions import require

__all__ = ["register"]


def register() -> None:
    """Makes `tensor_transport="shoal"` valid. Call it before defining the actors; again does no harm."""
    require("ray", "2.61", "2.62")
    import torch
    from ray.experimental import register_tensor_transport

    from ._manager import Transport

    # Ray refuses a second registration, and in an actor it may have made the first itself.
    with contextlib.suppress(ValueError):
        register_tensor_transport("shoal", ["cpu"], Transport, torch.Tensor)
