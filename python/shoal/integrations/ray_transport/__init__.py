"""Shoal's weight channel as a Ray tensor transport. See docs/ray-transport.md."""

import contextlib

from .._interface import require

__all__ = ["register"]

_MANAGER = "ray.experimental:TensorTransportManager"
_METADATA = ["tensor_transport_metadata", "communicator_metadata"]
_INTERFACE = {
    "ray._private.ray_constants:RDT_FETCH_FAIL_TIMEOUT_SECONDS": [],
    "ray.experimental:register_tensor_transport": [
        "transport_name",
        "devices",
        "transport_manager_class",
        "data_type",
    ],
    f"{_MANAGER}.extract_tensor_transport_metadata": ["obj_id", "rdt_object"],
    f"{_MANAGER}.recv_multiple_tensors": ["obj_id", *_METADATA, "target_buffers"],
    f"{_MANAGER}.garbage_collect": ["obj_id", "tensor_transport_meta", "tensors"],
    f"{_MANAGER}.abort_transport": ["obj_id", "communicator_metadata"],
}


def register() -> None:
    """Makes `tensor_transport="shoal"` valid. Call it before defining the actors; again does no harm."""
    require("Ray", _INTERFACE)
    import torch
    from ray.experimental import register_tensor_transport

    from ._manager import Transport

    # Ray refuses a second registration, and in an actor it may have made the first itself.
    with contextlib.suppress(ValueError):
        register_tensor_transport("shoal", ["cpu"], Transport, torch.Tensor)
