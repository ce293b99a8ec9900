"""A trainer beside a real engine, whose core and two tensor-parallel workers are processes of their own."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import vllm
from vllm_models import LENGTH, PROMPT, continuation, llama, save

import shoal
from shoal import weights
from shoal.integrations.vllm import EXTENSION, Engines


def sample(llm):
    llm.reset_prefix_cache()
    greedy = vllm.SamplingParams(temperature=0, max_tokens=LENGTH, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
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

    def fail_part_way():
        stray = weights.Sender({**model.state_dict(), "stray": torch.ones(3), "late": torch.ones(2**23)})
        engines.connect(stray)
        with pytest.raises(shoal.Error, match=r"(?s)worker \d of vLLM engine 0 failed.*stray"):
            engines.push(stray)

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
