"""Runs in every process of any vLLM that is installed beside Shoal, so it imports nothing of Shoal's."""


def register() -> None:
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:  # a vLLM from before weight transfer
        return
    engine = "shoal.integrations.vllm._transfer_engine", "TransferEngine"
    WeightTransferEngineFactory.register_engine("shoal", *engine)
