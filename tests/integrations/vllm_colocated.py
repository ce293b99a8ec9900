"""Two FSDP2 ranks, each beside an LLM of its own that has Shoal's backend."""

import vllm
from vllm_driver import sample
from vllm_models import continuation, llama, on_ranks, save, sharded

from shoal.integrations.vllm import connect


def start_engine():
    config = {"backend": "shoal"}
    return [vllm.LLM(checkpoint, weight_transfer_config=config, dtype="float32", enforce_eager=True)]


def train(rank, llm):
    try:
        with connect(sharded(llama(1)), llm) as engines:
            assert sample(llm) == continuation(llama(0))
            engines.push()
        assert sample(llm) == continuation(llama(1))
    finally:
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    checkpoint = save(llama(0))
    assert on_ranks(2, train, start_engine) == [0, 0]
