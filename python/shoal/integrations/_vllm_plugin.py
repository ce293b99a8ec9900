"""Runs in every process of any vLLM that is installed beside Shoal, so it imports nothing of Shoal's."""

import contextlib


def register() -> None:
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:  # a vLLM from before weight transfer
        return
    engine = "shoal.integrations.vllm._transfer_engine", "TransferEngine"
    with contextlib.suppress(ValueError):  # vLLM may load its plugins twice, and refuses a name that it has
        WeightTransferEngineFactory.register_engine("shoal", *engine)
