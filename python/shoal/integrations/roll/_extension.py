"""vLLM takes one extension for its workers, and both ROLL and Shoal need theirs."""

from roll.third_party.vllm.worker import WorkerV1

from .. import vllm


class WorkerExtension(WorkerV1, vllm.WorkerExtension):  # type: ignore[misc]
    pass
