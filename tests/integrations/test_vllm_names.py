"""vLLM is given a checkpoint's names and shapes, also where transformers changes them as it loads."""

import contextlib
import sys
import types

import pytest
import safetensors.torch
import torch
import transformers
from recipes.conftest import save_tiny_model

from shoal.integrations.openrlhf._tensors import as_in_checkpoint, gathered
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._pretrained import Pretrained
from shoal.recipes.grpo._vllm_sampler import VllmSampler

SIZES = {"hidden_size": 16, "intermediate_size": 16}
TEXT = SIZES | {"vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**TEXT, num_local_experts=2)
    ),
    "pythia": lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**TEXT)),
    "qwen3.5": lambda: transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(
            text_config=TEXT | {"head_dim": 8, "layer_types": ["full_attention"]},
            vision_config=SIZES | {"depth": 1, "num_heads": 2, "out_hidden_size": 16},
        )
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    """The checkpoint, its model as a trainer holds it, and its language model's tensors."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    MODELS[request.param]().save_pretrained(folder)
    start = Pretrained(request.param, folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    model = start.model()
    assert dict(model.named_parameters()).keys() - tensors.keys()
    return start, model, {name: one for name, one in tensors.items() if "visual" not in name}


def test_the_recipes_sampler(saved, monkeypatch):
    start, model, expected = saved
    loaded = {}
    engine = types.SimpleNamespace(
        apply_model=lambda function: function(types.SimpleNamespace(load_weights=loaded.update)),
        reset_prefix_cache=lambda: None,
    )
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(LLM=lambda *_, **__: engine))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # only so that it is put back
    sampler = VllmSampler(start, Options())
    for name, weight in model.named_parameters():
        sampler.parameters()[name].copy_(weight.detach())
    sampler.pushed(1)
    torch.testing.assert_close(loaded, expected)


def test_openrlhfs_trainer(saved):
    _, model, expected = saved
    whole = dict(model.named_parameters())
    torch.testing.assert_close(as_in_checkpoint(model, whole), expected)

    shards = {name: torch.nn.Parameter(torch.empty(0)) for name in whole}
    names = {shard: name for name, shard in shards.items()}

    @contextlib.contextmanager
    def gather(parameters):
        [shard] = parameters
        shard.data = whole[names[shard]].data
        yield
        shard.data = torch.empty(0)

    torch.testing.assert_close(dict(gathered(model, shards, gather)), expected)
