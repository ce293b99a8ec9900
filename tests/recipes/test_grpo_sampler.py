"""What the recipe adds to the transformers sampler. tests/rollouts has the sampler itself."""

import asyncio
import dataclasses
import shutil

import peft
import pytest
import torch
import transformers
from recipes.conftest import tokens_of
from rollouts.test_transformers_sampler import generate, plain_log_probs

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._model.checks import checked
from shoal.recipes.grpo._model.policy import STEPS_LEARNT
from shoal.recipes.grpo._model.pretrained import Pretrained, find
from shoal.recipes.grpo._sampling.sampler import TransformersSampler, unshown_tokens
from shoal.rollouts import Request

OPTIONS = Options(dtype="float32")
ASKED = Request([2, 3], 4, seed=0)


def test_tokens_carry_the_steps_that_their_weights_have_learnt(tiny_model):
    sampler = TransformersSampler(Pretrained("tiny", tiny_model), OPTIONS)
    sampler.weights()[STEPS_LEARNT] += 7
    sampler.pushed(1)
    assert set(generate(sampler, [ASKED])[0].versions) == {7}


def test_a_reward_sees_all_special_tokens_but_the_stop_and_the_pad(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "tagged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["now"], "pad_token": "please"})
    tokenizer.save_pretrained(folder)
    assert unshown_tokens(Pretrained("tagged", folder)) == set(tokens_of("<end> please"))


def test_a_sampler_avoids_cudnn_attention_and_frees_a_shared_gpu(tiny_model, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    torch.backends.cuda.enable_cudnn_sdp(True)
    sampler = TransformersSampler(Pretrained("tiny", tiny_model), dataclasses.replace(OPTIONS, colocate=True))
    generate(sampler, [ASKED])
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert not freed
    asyncio.run(sampler.rest())
    assert freed


def test_a_sampler_goes_on_from_saved_adapters(tiny_model, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), config)
    adapted.save_pretrained(tmp_path)
    sampler = TransformersSampler(find(str(tmp_path)), dataclasses.replace(OPTIONS, lora=2))
    [made] = generate(sampler, [ASKED])
    assert made.log_probs == plain_log_probs(adapted, ASKED, made)
    assert all("lora_" in name for name in sampler.weights().keys() - {STEPS_LEARNT})


SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.5, "pad_token_id": None, "eos_token_id": 0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}


def saved(config, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return find(str(folder))


def test_a_model_that_would_be_sampled_wrongly_is_bad_input(tiny_model, tmp_path):
    with pytest.raises(BadInput, match="model: this bert-generation model cannot be sampled rightly"):
        TransformersSampler(saved(transformers.BertGenerationConfig(**SIZES), tiny_model, tmp_path), OPTIONS)


@pytest.mark.parametrize(
    "config",
    [
        transformers.Phi3Config(
            **SIZES, max_position_embeddings=64, original_max_position_embeddings=16, rope_parameters=LONGROPE
        ),
        transformers.Llama4TextConfig(
            **SIZES,
            head_dim=8,
            num_key_value_heads=2,
            moe_layers=[],
            no_rope_layers=[0],
            floor_scale=16,
            intermediate_size_mlp=16,
        ),
    ],
    ids=["longrope", "attention temperature"],
)
def test_a_model_is_limited_to_lengths_at_which_its_batch_changes_nothing(tiny_model, tmp_path, config):
    start = checked(saved(config, tiny_model, tmp_path))
    sampler = TransformersSampler(start, OPTIONS)

    def is_right_beside(longest):
        asked = [ASKED._replace(copy=copy) for copy in range(4)]
        *made, _ = generate(sampler, [*asked, Request([3] * (longest - 4), 4, 0)], str(longest))
        return all(one.log_probs == plain_log_probs(sampler.model, ASKED, one) for one in made)

    assert is_right_beside(start.limit.tokens)
    with pytest.raises(ValueError, match="longer than the 16 that the model takes before"):
        is_right_beside(start.limit.tokens + 1)
    sampler._limit = None
    assert not is_right_beside(2 * start.limit.tokens)
