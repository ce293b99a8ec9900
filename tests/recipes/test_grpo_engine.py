"""The sampling engine against plain passes of the same model."""

import contextlib
import types

import numpy as np
import peft
import pytest
import torch
import transformers

from shoal.recipes.grpo import Options
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._sampling import sampler
from shoal.recipes.grpo._sampling.engine import Engine, Request, attention, disagreement, paged
from shoal.recipes.grpo._sampling.engine.drawing import draw
from shoal.recipes.grpo._sampling.engine.graphs import Graphs, rounded_up
from shoal.recipes.grpo._sampling.engine.padded import PaddedRunner
from shoal.recipes.grpo._sampling.engine.paged import PagedRunner
from shoal.recipes.grpo._sampling.engine.pages import PAGE
from shoal.recipes.grpo._training.batch import make_batch
from shoal.recipes.grpo._training.reference import Reference

TEMPERATURE = 0.7
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
WINDOW = {"sliding_window": 5}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "llama": (PagedRunner, {}),
    "qwen2": (PagedRunner, MIXED | {"use_sliding_window": True}),
    "qwen3": (PagedRunner, {}),
    "mistral": (PagedRunner, WINDOW),
    "phi3": (PagedRunner, WINDOW),
    "gemma3_text": (PagedRunner, MIXED),
    "gemma2": (PaddedRunner, MIXED | {"attn_logit_softcapping": 1.0}),
    "gpt_oss": (PaddedRunner, MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "qwen3_5_text": (PaddedRunner, HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}),
}


def model_of(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][1])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def engine_of(model, **settings):
    usual = {"stops": [], "temperature": TEMPERATURE, "top_p": 1.0, "cache_bytes": 2**28}
    return Engine(model, **usual | settings)


def request(length, copies=2, limit=6, seed=0):
    prompt = torch.randint(32, [length], generator=torch.Generator().manual_seed(length))
    return Request(prompt.tolist(), copies, limit, seed)


def finish(engine, *requests):
    completions = [one for asked in requests for one in engine.submit(asked)]
    while engine.busy:
        engine.step()
    return completions


def assert_as_plain_passes(model, completions, atol=1e-4):
    for one in completions:
        with torch.enable_grad():  # which leaves out the prepacked weights
            tokens = torch.tensor([one.request.prompt + one.tokens[:-1]], device=model.device)
            logits = model(tokens).logits[0].detach().cpu()
        log_probs = (logits[-len(one.tokens) :].float() / TEMPERATURE).log_softmax(dim=1)
        expected = log_probs[range(len(one.tokens)), one.tokens]
        torch.testing.assert_close(torch.tensor(one.log_probs), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_join_midway_have_the_log_probs_of_plain_passes(family, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 16)
    engine = engine_of(model := model_of(family), stops=[3, 4])
    assert type(engine.runner) is FAMILIES[family][0]
    first = engine.submit(request(PAGE - 2)) + engine.submit(request(1, seed=None))
    engine.step()
    later = finish(engine, request(PAGE), request(PAGE + 3, copies=3), request(2, limit=1))
    assert_as_plain_passes(model, first + later)
    for one in first + later:
        assert not {3, 4} & set(one.tokens[:-1])
        assert one.tokens[-1] in (3, 4) or len(one.tokens) == one.request.limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "cause"),
    [("trocr", "other probabilities"), ("bert-generation", "later ones"), ("minimax", "fails with")],
)
def test_a_model_that_would_be_sampled_wrongly_is_found_out(family, cause, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | {"pad_token_id": 1, "decoder_ffn_dim": 16})
    assert cause in disagreement(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_rounding_is_no_disagreement(family):
    assert disagreement(model_of(family).bfloat16()) is None


def test_a_window_that_is_only_in_the_mask_is_kept():
    model = model_of("qwen2")
    model.model.layers[0].self_attn.sliding_window = None
    assert_as_plain_passes(model, finish(engine_of(model), request(9)))


def test_the_text_of_a_model_that_also_takes_images_is_paged():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=SIZES | MIXED, vision_config=vision)
    engine = engine_of(model := transformers.AutoModelForCausalLM.from_config(config).eval())
    assert type(engine.runner) is PagedRunner
    assert_as_plain_passes(model, finish(engine, request(9)))


def test_a_long_answer_holds_up_no_other():
    engine = engine_of(model_of(), cache_tokens=2 * PAGE)
    [long] = engine.submit(request(3, copies=1, limit=20))
    short = [engine.submit(request(3, copies=1, limit=2))[0] for _ in range(5)]
    assert [one for _ in range(10) for one in engine.step()] == short
    assert len(long.tokens) == 10


def test_a_prompt_is_computed_and_stored_once():
    engine, read = engine_of(model := model_of()), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    finish(engine, request(3 * PAGE, copies=8, limit=2))
    assert read == [3 * PAGE, 8]
    assert (engine.runner.cache.size - 1, engine.runner.cache.used) == (3 + 8, 0)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("tokens", [1, 4 * PAGE])
def test_a_small_cache_changes_no_sample(family, tokens):
    model = model_of(family)
    requests = [request(PAGE + 1, copies=5, limit=3), request(4, limit=3, seed=1)]
    small = engine_of(model, cache_tokens=tokens)
    expected = [one.tokens for one in finish(engine_of(model), *requests)]
    assert [one.tokens for one in finish(small, *requests)] == expected
    if family == "llama":
        assert small.runner.cache.size - 1 <= max(2, tokens // PAGE)  # one completion needs two


@pytest.mark.parametrize("lora", [False, True])
def test_a_request_after_a_push_sees_nothing_of_the_old_weights(lora):
    model = model_of()
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    engine, asked = engine_of(model), request(PAGE + 1, limit=16)
    running = engine.submit(asked)
    engine.step()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.detach().add_(torch.randn_like(weight) / 10)
    engine.weights_changed()
    after = finish(engine, asked)
    assert_as_plain_passes(model, after)
    assert [len(one.tokens) for one in running] == [16, 16]
    assert after[0].log_probs[0] != running[0].log_probs[0]


def test_a_sampler_packs_pushed_weights_anew(tiny_model):
    options = Options(max_new_tokens=16, dtype="float32")
    used, fresh = (sampler.TransformersSampler(Pretrained("tiny", tiny_model), options) for _ in range(2))
    used.sample([([2, 3], 0)])
    for one in used, fresh:
        for weight in one.weights().values():
            weight *= 2
        one.pushed(1)
    assert (used.sample([([2, 3], 0)]).log_probs == fresh.sample([([2, 3], 0)]).log_probs).all()


def test_the_default_cache_fits_the_free_memory_and_ignores_small_changes_in_it(tiny_model, monkeypatch):
    policy = sampler.TransformersSampler(Pretrained("tiny", tiny_model), Options()).policy

    def size_with(free):
        monkeypatch.setattr(sampler, "room", lambda device: free)
        return sampler._cache_bytes(policy, Options())

    assert 2**19 <= (size := size_with(2**20)) <= 2**20
    assert size_with(size * 3 // 2) == size


def test_a_page_keeps_nothing_of_its_last_use():
    engine = engine_of(model := model_of())
    finish(engine, request(9))
    with torch.inference_mode():
        for layer in engine.runner.cache.layers:
            layer.values[:, 1:] = torch.nan
    assert_as_plain_passes(model, finish(engine, request(2)))


def test_bfloat16_stays_near_a_plain_pass():
    model = model_of().bfloat16()
    assert_as_plain_passes(model, finish(engine_of(model), request(PAGE - 3, limit=16)), atol=0.15)


def test_top_p_draws_from_the_nucleus_alone():
    logits = torch.tensor([0.05, 0.5, 0.1, 0.3, 0.05]).log().expand(5, -1)
    tokens, log_probs = draw(logits, [0.0, 0.62, 0.63, 1.0, None], temperature=1, top_p=0.7)
    assert tokens == [1, 1, 3, 1, 1]
    assert torch.tensor(log_probs).exp().tolist() == pytest.approx([5 / 8, 5 / 8, 3 / 8, 5 / 8, 5 / 8])


def test_under_top_p_a_training_pass_has_the_samplers_log_probs(tiny_model):
    start = Pretrained("tiny", tiny_model)
    options = Options(group=4, max_new_tokens=6, temperature=0.6, top_p=0.8, kl=0.1, dtype="float32")
    rollouts = sampler.TransformersSampler(start, options).sample([([2, 3], 0), ([4], 1)])
    batch = Reference(start, options).annotate(make_batch(rollouts, np.eye(2, 4), options))
    np.testing.assert_allclose(batch.reference_log_probs, rollouts.log_probs, atol=1e-5)


def test_an_empty_request_is_refused():
    with pytest.raises(ValueError, match="has 0 tokens, 2 copies"):
        request(0)


def test_few_shapes_cover_all_sizes():
    assert sorted({rounded_up(size, least=8) for size in range(1, 100)}) == [8, 16, 24, 32, 48, 64, 96, 128]
    assert all(rounded_up(size, least=4) >= size for size in range(1, 1000))


class RecordedGraph(torch.utils._python_dispatch.TorchDispatchMode):
    """As a CUDA graph: replays operations on the tensors that they had, and runs none of the Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        assert not isinstance(result, int | float), f"{operation} would wait for the device"
        self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        RecordedGraph.replays += 1
        for operation, arguments, keywords, result in self.operations:
            again = operation(*arguments, **keywords)
            if isinstance(result, torch.Tensor) and again.data_ptr() != result.data_ptr():
                result.copy_(again)

    def pool(self):
        return None


def test_the_gpus_path_on_recorded_operations(monkeypatch):
    stand_ins = {"Stream": types.SimpleNamespace, "stream": contextlib.nullcontext, "synchronize": int}
    stand_ins |= {"CUDAGraph": RecordedGraph, "graph": lambda graph, *_, **__: graph}
    stand_ins |= {"get_sync_debug_mode": int, "set_sync_debug_mode": str}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(attention, "_TOKENS_GATHERED", 12 * PAGE)
    monkeypatch.setattr(paged, "InPlaceDecode", None)
    engine = engine_of(model := model_of("gemma3_text"))
    engine.runner._graphs = Graphs(engine.runner._decode)

    first = engine.submit(request(PAGE - 5, limit=12))
    for _ in range(5):
        engine.step()
    later = finish(engine, request(3, copies=3), request(PAGE, copies=1))  # for which the cache moves
    assert RecordedGraph.replays == 7
    assert_as_plain_passes(model, first + later)
