"""The receiving end, in vLLM's workers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._interface import require
from ..vllm import WorkerExtension

_SERVERS = "skyrl.backends.skyrl_train.inference_servers"

require("SkyRL", {f"{_SERVERS}.new_inference_worker_wrap:NewInferenceWorkerWrap": []})

from skyrl.backends.skyrl_train.inference_servers import new_inference_worker_wrap  # noqa: E402


class InferenceWorker(new_inference_worker_wrap.NewInferenceWorkerWrap, WorkerExtension):  # type: ignore[misc]
    """For vLLM's `worker_extension_cls`: SkyRL's own extension, and Shoal's."""

    __module__ = "shoal.integrations.skyrl"

    def shoal_describe(self, *args: Any) -> Any:
        with _loading_tied_heads():
            return super().shoal_describe(*args)


@contextlib.contextmanager
def _loading_tied_heads() -> Iterator[None]:
    """SkyRL's FSDP trains a tied model's head apart from its embeddings, but vLLM has one tensor for both.

    In SkyRL's own sync, vLLM's reload hides the tie from the loader, so the head comes last and stays.
    A loader that saw the tie would skip the head, and sample from another policy than the stock job does.
    """
    from vllm.model_executor.models import utils

    find_ties = getattr(utils, "_get_tied_embedding_params", None)
    if find_ties is None:  # older models skip the head by name, in either sync
        yield
        return
    utils._get_tied_embedding_params = lambda model: {}
    try:
        yield
    finally:
        utils._get_tied_embedding_params = find_ties
