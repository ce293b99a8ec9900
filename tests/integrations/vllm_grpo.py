"""Runs of `shoal grpo` on a real vLLM. The first argument names one, and the second is its input."""

import contextlib
import io
import itertools
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import shoal
from shoal.recipes import BadInput, grpo
from shoal.recipes.grpo._sampling import sampler_mesh
from shoal.recipes.grpo._sampling.samplers import Samplers
from shoal.rollouts import Request

sys.path.append(str(Path(__file__).parents[1]))
from recipes.conftest import lines_of, save_tiny_model, write_rows

STEPS = 12
WIDTH = 64  # for the narrowest heads that vLLM takes
OUT = Path("out")


def options(**changes):
    usual = grpo.Options(
        model="./model", data=Path(sys.argv[2]), out=OUT, sampler="vllm", dtype="float32", steps=STEPS
    )
    return replace(usual, **{"group": 8, "lr": 0.003, "temperature": 1.3, "max_new_tokens": 1} | changes)


def figures(name):
    return [line[name] for line in lines_of(OUT / "metrics.jsonl", name)]


def check_agreement():
    """At every step, vLLM gave its samples the probabilities that the trainer gives them."""
    assert 0 < max(figures("drift")) < 1e-3, figures("drift")
    assert sum(norm > 0 for norm in figures("gradient_norm")) > 2


def before_push(step, action):
    """Calls `action` with the samplers' pool."""
    push, steps = Samplers.push, itertools.count(1)

    def acting(samplers):
        if next(steps) == step:
            action(samplers.pool)
        push(samplers)

    return mock.patch.object(Samplers, "push", acting)


def kill(rank):
    return lambda _: os.kill(shoal.find("sampler").status()[rank].pid, signal.SIGKILL)


def whole():
    """Two engines that stay awake, with prompts long enough for the prefix cache."""
    save_tiny_model(Path("model"), WIDTH)
    config = transformers.AutoConfig.from_pretrained("model", max_position_embeddings=256)
    config.save_pretrained("model")
    rows = [{"prompt": "please " * 130 + "say" + " now" * count, "answer": 2} for count in range(8)]

    def check_seeds(samplers):
        group = [Request([3, 2], 1, 7, copy, temperature=1.3) for copy in range(8)]
        made = samplers.all("generate")([*group, Request([2], 1, 8), *group]).result()
        first, second = ([one.tokens[0] for one in by_engine] for by_engine in made)
        assert first[:8] == first[9:] == second[:8]
        assert len(set(first[:8])) > 1

    with before_push(2, check_seeds):
        data = write_rows(Path("long.jsonl"), rows)
        grpo.train(options(data=data, samplers=2, prompts=4, top_p=0.9, lr=0.0003))
    check_agreement()
    assert figures("reward")[0] < 0.5 < figures("reward")[-1]


def tensor_parallel():
    """One engine of two workers, asleep while two FSDP ranks train. One of its workers is killed."""
    save_tiny_model(Path("model"), WIDTH)

    def check_slices(_):
        for rank, weights in enumerate(shoal.find("sampler").all("weights")().result()):
            (shard,) = weights["model.layers.0.self_attn.q_proj.weight"]
            assert (shard.tensor.shape, shard.offset[0]) == ((WIDTH // 2, WIDTH), rank * WIDTH // 2)
            events = Path(f"sleep-{rank}.txt").read_text().split()
            assert events == (["sleep", "weights", "kv_cache"] * 3)[:-1]

    with before_push(3, check_slices), before_push(4, kill(1)):
        grpo.train(
            options(tensor_parallel=2, trainers=2, fsdp=True, colocate=True, max_new_tokens=3, top_p=0.9)
        )
    check_agreement()
    assert figures("restarts")[-1] == 1


def adapters():
    """New ones, on a sampler that is killed. Then a model that holds some, on two engines of two workers."""
    base = save_tiny_model(Path("model").resolve(), WIDTH)

    def check_names(_):
        (names,) = shoal.find("sampler").all("weights")().result()
        assert {name for name in names if ".lora_" not in name} == {"steps_learnt"}

    with before_push(1, check_names), before_push(3, kill(0)):
        grpo.train(options(lora=4, lr=0.01, colocate=True))
    check_agreement()
    assert (figures("held_out"), figures("restarts")[-1]) == ([0, 1], 1)

    OUT.rename("first")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(
        "held"
    )
    grpo.train(options(model="./held", samplers=2, tensor_parallel=2, steps=4, lr=0.01, temperature=2))
    check_agreement()


def fallback():
    """vLLM takes no temperature above 2."""
    save_tiny_model(Path("model"), WIDTH)
    said = io.StringIO()
    with mock.patch.object(sampler_mesh, "tries_vllm", return_value=True), contextlib.redirect_stderr(said):
        grpo.train(options(sampler="auto", temperature=3, steps=2))
    assert "vLLM cannot serve ./model" in said.getvalue(), said.getvalue()
    assert "Sampling with transformers instead" in said.getvalue()
    assert len(figures("drift")) == 2

    with pytest.raises(BadInput, match=r"vLLM cannot serve ./model: .*attention heads"):
        grpo.train(options(tensor_parallel=3, out=Path("refused")))


def calculator():
    """A real model calls a tool, while its sampler runs two steps ahead."""
    Path("varied.py").write_text("def of(completion_ids, **_): return list(map(sum, completion_ids))")
    small = {"steps": 3, "prompts": 1, "group": 4, "held_out": 1, "dtype": "float32", "checkpoint_every": 0}
    task = {"model": sys.argv[2], "task": "calculator", "reward": ["exact", "varied.py:of"]}
    grpo.train(grpo.Options(sampler="vllm", staleness=2, out=OUT, **task, **small))
    print({name: figures(name) for name in ("staleness", "turns", "reward/exact", "drift")})
    assert (max(figures("staleness")), sum(figures("episode_failures"))) == (2, 0)
    assert max(figures("turns")) > 1
    assert 0 < figures("drift")[0] < 1e-3  # of equal weights


if __name__ == "__main__":
    globals()[sys.argv[1]]()
