"""The weight-transfer backend "shoal". Only vLLM's workers import it."""

from __future__ import annotations

from typing import Any, NoReturn

from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.utils.import_utils import resolve_obj_by_qualname

from shoal import Error

from ._extension import WorkerExtension


class TransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """Gives its worker Shoal's extension, since a trainer needs answers and a backend's calls have none."""

    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        worker = resolve_obj_by_qualname(vllm_config.parallel_config.worker_cls)
        if not issubclass(worker, WorkerExtension):
            worker.__bases__ += (WorkerExtension,)

    def _refuse(self, *_: object) -> NoReturn:
        raise Error("this engine takes its weights from shoal.integrations.vllm.connect()")

    parse_init_info = init_transfer_engine = _refuse
    start_weight_update = receive_weights = finish_weight_update = _refuse

    def shutdown(self) -> None:
        """The ends belong to the worker."""
