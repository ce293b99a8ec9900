"""The weight-transfer backend "shoal". Only vLLM's workers import it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.utils.import_utils import resolve_obj_by_qualname

from shoal import Error, weights

from ._targets import Target


@dataclass
class InitInfo:
    connection: str
    descriptions: dict[str, list[str]]  # of all ends of each kind


@dataclass
class UpdateInfo:
    connection: str
    timeout: float | None


class TransferEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self.targets: dict[str, Target] = {}  # by connection
        # A backend's own calls return nothing, and a trainer needs the workers' descriptions.
        extension = resolve_obj_by_qualname("shoal.integrations.vllm.WorkerExtension")
        worker = resolve_obj_by_qualname(vllm_config.parallel_config.worker_cls)
        if not issubclass(worker, extension):
            worker.__bases__ += (extension,)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        for kind, end in self._target(init_info.connection).ends().items():
            end.connect(map(weights.Description.from_text, init_info.descriptions[kind]))

    def start_weight_update(self) -> None:
        """A push is one update, which starts and finishes its own reload."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self._target(update_info.connection).receive(update_info.timeout)

    def finish_weight_update(self) -> None:
        """See `start_weight_update`."""

    def shutdown(self) -> None:
        while self.targets:
            self.targets.popitem()[1].close()

    def _target(self, connection: str) -> Target:
        if connection not in self.targets:
            raise Error("this worker is not connected; call connect() first")
        return self.targets[connection]
