"""A trainer beside a real engine, whose core and two tensor-parallel workers are processes of their own."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm_models import LENGTH, PROMPT, continuation, llama, save, with_adapter

import shoal
from shoal import weights
from shoal.integrations.vllm import EXTENSION, Engines, connect


def sample(llm, adapter=None):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=LENGTH, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, lora_request=adapter, use_tqdm=False)
    return list(answer.outputs[0].token_ids)


def main():
    model = llama(0)
    llm = vllm.LLM(
        save(model),
        worker_extension_cls=EXTENSION,
        tensor_parallel_size=2,
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_lora=True,
    )
    said = [continuation(model)]
    assert sample(llm) == said[0]

    def train():
        model.load_state_dict(llama(len(said)).state_dict())
        assert continuation(model) not in said
        said.append(continuation(model))

    engines, sender = Engines(llm.collective_rpc), weights.Sender(model.state_dict)
    engines.connect(sender)
    for version in 1, 2:
        train()
        assert sample(llm) == said[-2]
        assert engines.push(sender).version == version
        assert sample(llm) == said[-1]
    print("passed: pushes")

    def half(rank):
        return {
            name: weights.Shard(whole.chunk(2)[rank], whole.shape, [rank * len(whole) // 2, 0][: whole.ndim])
            for name, whole in model.state_dict().items()
        }

    train()
    first, second = (weights.Sender(functools.partial(half, rank)) for rank in range(2))
    second.connect(engines.connect(first, [second.describe()]))
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(second.send)
        engines.push(first)
    assert sample(llm) == said[-1]
    print("passed: a sharded trainer")

    train()
    changing = dict(model.state_dict())
    engines.connect(changed := weights.Sender(changing))
    changing["lm_head.weight"] = torch.ones(3)
    with pytest.raises(shoal.Error, match=r"lm_head\.weight"):
        engines.push(changed)
    assert sample(llm) == said[-2]
    print("passed: a refused push")

    with pytest.raises(shoal.Error, match=r"worker \d of vLLM engine 0 failed.*stray"):
        engines.connect(weights.Sender({**model.state_dict(), "stray": torch.ones(3)}))
    print("passed: an unknown name")

    with connect(model, llm) as connection:
        assert connection.push(version=9).version == 9
    assert (sample(llm), llm.get_weight_version()) == (said[-1], "9")
    print("passed: the model itself")

    with connect(adapted := with_adapter(llama(len(said) - 1), 0), llm, adapter="policy") as connection:
        connection.push()
    assert sample(llm, LoRARequest("policy", 1, "shoal:policy")) == continuation(adapted) != said[-1]
    print("passed: an adapter")

    def fail_part_way():
        def all_but_one():
            yield from list(model.state_dict().items())[:-1]
            raise MemoryError("no room for the last")

        sources = iter([iter(model.state_dict().items()), all_but_one()])
        engines.connect(failing := weights.Sender(lambda: next(sources)))
        with pytest.raises(MemoryError):
            engines.push(failing)

    fail_part_way()
    train()
    engines.connect(sender)
    engines.push(sender)
    assert sample(llm) == said[-1]
    print("passed: a push after a failed one")

    fail_part_way()
    with pytest.raises(vllm.v1.engine.exceptions.EngineDeadError):
        sample(llm)
    print("passed: torn weights")

    with pytest.raises(shoal.Error):
        engines.push(sender, timeout=5)
    print("passed: a dead engine")


if __name__ == "__main__":
    main()
