"""What Ray calls. To Ray the transport is one-sided, since the reader asks the server by itself."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from ray._private.ray_constants import RDT_FETCH_FAIL_TIMEOUT_SECONDS
from ray.experimental import CommunicatorMetadata, TensorTransportManager, TensorTransportMetadata

from . import _memory
from ._server import Address, TensorServer, read

# Less than Ray's own limit, whose error does not say who was waited for.
_PATIENCE = RDT_FETCH_FAIL_TIMEOUT_SECONDS / 2


@dataclass
class Metadata(TensorTransportMetadata):
    server: Address | None = None


class Transport(TensorTransportManager):
    """Ray makes one in each process."""

    def __init__(self) -> None:
        self._server: TensorServer | None = None  # a process that only reads needs no socket or thread
        self._lock = threading.Lock()

    def tensor_transport_backend(self) -> str:
        return "SHOAL"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True  # or Ray would kill a server for its reader's death

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Metadata:
        with self._lock:
            server = self._server = self._server or TensorServer(_PATIENCE)
        layout: list[Any] = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        # Ray checks one device for all the tensors, so it is shown one that it must refuse, if there is any.
        device = next((tensor.device.type for tensor in rdt_object if not tensor.is_cpu), "cpu")
        if device == "cpu":
            server.results[obj_id] = rdt_object
        return Metadata(layout, device, server.address)

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        tensors = target_buffers or [_memory.empty(*one) for one in tensor_transport_metadata.tensor_meta]
        if any(tensor.numel() for tensor in tensors):
            read(tensor_transport_metadata.server, obj_id, tensors, _PATIENCE)
        return tensors

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: CommunicatorMetadata
    ) -> None:
        raise NotImplementedError("Ray does not ask a one-sided transport to send")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        if self._server:
            self._server.results.pop(obj_id, None)

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        """Each end notices the other's death or silence, and gives up by itself."""
