"""The receiving end, in vLLM's workers."""

from .._interface import require
from ..vllm import WorkerExtension

require(
    "SkyRL",
    {"skyrl.backends.skyrl_train.inference_servers.new_inference_worker_wrap:NewInferenceWorkerWrap": []},
)

from skyrl.backends.skyrl_train.inference_servers import new_inference_worker_wrap  # noqa: E402


class InferenceWorker(new_inference_worker_wrap.NewInferenceWorkerWrap, WorkerExtension):  # type: ignore[misc]
    """For vLLM's `worker_extension_cls`: SkyRL's own extension, and Shoal's."""

    __module__ = "shoal.integrations.skyrl"
