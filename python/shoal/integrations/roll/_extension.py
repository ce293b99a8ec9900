"""vLLM takes one extension for its workers, and both ROLL and Shoal need theirs."""

from roll.third_party.vllm.worker import WorkerBase

from .. import vllm


class WorkerExtension(WorkerBase, vllm.WorkerExtension):  # type: ignore[misc]
    """ROLL's WorkerV1 only adds a LoRA loader in place of vLLM's, which misnames layers in vLLM 0.29."""
