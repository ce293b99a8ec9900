"""vLLM's workers take one extension, and verl needs its own there too. Only they import this."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from shoal.integrations.vllm import WorkerExtension


class Extension(vLLMColocateWorkerExtension, WorkerExtension):  # type: ignore[misc]
    pass
