"""The sampling engine against plain passes of the same model."""

import contextlib
import random
import types

import peft
import pytest
import torch
import transformers

from shoal.rollouts import Request
from shoal.rollouts._samplers.transformers import attention, paged, scheduler
from shoal.rollouts._samplers.transformers.agreement import disagreement
from shoal.rollouts._samplers.transformers.drawing import draw
from shoal.rollouts._samplers.transformers.graphs import Graphs, rounded_up
from shoal.rollouts._samplers.transformers.padded import PaddedRunner
from shoal.rollouts._samplers.transformers.paged import PagedRunner
from shoal.rollouts._samplers.transformers.pages import PAGE
from shoal.rollouts._samplers.transformers.scheduler import Engine
from shoal.rollouts._samplers.transformers.sequences import Sequence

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
    return Engine(model, **{"stops": [], "cache_bytes": 2**28} | settings)


def prompt_of(length):
    return torch.randint(32, [length], generator=torch.Generator().manual_seed(length)).tolist()


def request(prompt, copies=2, limit=6, seed=0):
    """A group, for a prompt or for a length."""
    prompt = prompt_of(prompt) if isinstance(prompt, int) else prompt
    return [Request(prompt, limit, seed, copy, TEMPERATURE) for copy in range(copies)]


def submit(engine, *groups, cohort=None):
    engine.submit(sequences := [Sequence(one, cohort) for group in groups for one in group])
    return sequences


def finish(engine, *groups, cohort=None):
    sequences = submit(engine, *groups, cohort=cohort)
    while engine.busy:
        engine.step()
    return sequences


def next_turn(one, given=(1, 2, 3)):
    return request([*one.request.prompt, *one.tokens, *given], copies=1)


def tokens_read(model):
    """A list that gets the size of each later pass."""
    read = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    return read


def assert_as_plain_passes(model, completions, atol=1e-4):
    for one in completions:
        with torch.no_grad():
            tokens = torch.tensor([one.request.prompt + one.tokens[:-1]], device=model.device)
            logits = model(tokens).logits[0].cpu()
        log_probs = (logits[-len(one.tokens) :].float() / TEMPERATURE).log_softmax(dim=1)
        expected = log_probs[range(len(one.tokens)), one.tokens]
        torch.testing.assert_close(torch.tensor(one.log_probs), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_join_midway_have_the_log_probs_of_plain_passes(family, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 16)
    engine = engine_of(model := model_of(family), stops=[3, 4])
    assert type(engine.runner) is FAMILIES[family][0]
    first = submit(engine, request(PAGE - 2)) + submit(engine, request(1, seed=None))
    engine.step()
    later = finish(engine, request(PAGE), request(PAGE + 3, copies=3), request(2, limit=1))
    later += finish(engine, *map(next_turn, first + later))  # from the cache, if it is paged
    assert_as_plain_passes(model, first + later)
    for one in first + later:
        assert not {3, 4} & set(one.tokens[:-1])
        assert one.tokens[-1] in (3, 4) or len(one.tokens) == one.request.max_tokens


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
    [long] = submit(engine, request(3, copies=1, limit=20))
    short = [submit(engine, request(3, copies=1, limit=2))[0] for _ in range(5)]
    assert [one for _ in range(10) for one in engine.step() if engine.has_ended(one)] == short
    assert len(long.tokens) == 10


def test_of_waiting_requests_the_oldest_groups_start_first(monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_RUNNING", 1)
    engine = engine_of(model_of("llama"))
    asked = [Request(prompt_of(3 + at), 1, began=began) for at, began in enumerate([7, 5, 7, 2, 5])]
    for one in asked:
        submit(engine, [one])
    assert [asked.index(engine.step()[0].request) for _ in asked] == [3, 1, 4, 0, 2]


def test_a_prompt_is_computed_and_stored_once():
    engine, read = engine_of(model := model_of()), tokens_read(model)
    finish(engine, request(3 * PAGE, copies=8, limit=2))
    assert read == [3 * PAGE, 8]
    assert engine.runner.cache.size - 1 <= 3 + 8 + 1  # it grows by doubling
    assert engine.runner.cache.used == 0


def test_a_seed_gives_each_copy_the_row_of_numbers_that_stored_runs_drew():
    expected = torch.rand(8, 40, generator=torch.Generator().manual_seed(2**61 + 5)).tolist()
    assert [Sequence(one).draws for one in request(3, copies=8, limit=40, seed=2**61 + 5)] == expected


@pytest.mark.parametrize("length", [3, PAGE - 6, PAGE - 5, PAGE - 4, 2 * PAGE + 1])
def test_a_next_turn_computes_only_what_is_new(length):
    engine, read = engine_of(model := model_of()), tokens_read(model)
    first = finish(engine, request(length))
    read.clear()
    second = finish(engine, *map(next_turn, first))
    assert read[0] == 2 * (1 + 3)  # the last sampled token had not been read
    assert_as_plain_passes(model, second)
    afresh = finish(engine_of(model), *map(next_turn, first))
    assert [one.tokens for one in second] == [one.tokens for one in afresh]


def test_groups_share_a_system_prompt_within_a_pass_and_a_late_copy_computes_one_token():
    engine, read = engine_of(model := model_of()), tokens_read(model)
    groups = [request(prompt_of(2 * PAGE + 4) + [own] * 3) for own in range(3)]
    early = submit(engine, *groups)
    engine.step()
    late = finish(engine, groups[1][1:])
    assert read[:3] == [2 * PAGE + 3 * 7, 6, 1]
    assert late[0].tokens == early[3].tokens
    assert_as_plain_passes(model, early + late)


def test_the_pages_that_were_used_longest_ago_are_evicted():
    engine, read = engine_of(model := model_of(), cache_tokens=4 * PAGE), tokens_read(model)
    for length in PAGE + 1, 5, PAGE + 1, 6, 7, PAGE + 1, 5:
        finish(engine, request(length, copies=1, limit=1))
    assert read == [PAGE + 1, 5, 1, 6, 7, 1, 5]


def test_a_cohort_shares_pages_with_nobody_and_others_evict_their_own_first():
    engine, read = engine_of(model := model_of(), cache_tokens=4 * PAGE), tokens_read(model)
    calls = [(9, None), (9, "a"), (9, "b"), *((length, None) for length in range(10, 16)), (9, "a")]
    for length, cohort in calls:
        finish(engine, request(length, copies=1, limit=1), cohort=cohort)
    assert read == [9, 9, 9, *range(10, 16), 1]


def test_room_for_long_answers_is_counted_but_not_taken():
    engine = engine_of(model_of(), cache_tokens=64 * PAGE)
    submit(engine, request(3, copies=5, limit=16 * PAGE - 3), request(4, copies=1))
    assert len(engine.step()) == 2
    assert engine.runner.cache.size - 1 == 2


def test_random_traffic_in_a_small_cache_stays_right_and_leaks_no_page():
    engine, rng = engine_of(model := model_of(), cache_tokens=12 * PAGE), random.Random(0)
    prompts, made = [prompt_of(PAGE - 2), prompt_of(PAGE), prompt_of(2)], []
    for _ in range(150):
        if len(engine._waiting) < 2:
            prompt = rng.choice(prompts[:3] + prompts[-6:])[: 3 * PAGE]
            given = rng.choices(range(32), k=rng.choice([0, 0, 1, 30]))
            asked = request(prompt + given, rng.randint(1, 3), rng.randint(1, 8), rng.getrandbits(9))
            made += submit(engine, asked, cohort=rng.choice([None, None, "a"]))
        if rng.random() < 0.1:
            engine.abort({rng.choice(made[-6:])})
        prompts += [one.request.prompt + one.tokens for one in engine.step() if engine.has_ended(one)]
    finish(engine)
    assert_as_plain_passes(model, [one for one in made if one.tokens])
    engine.weights_changed()
    cache = engine.runner.cache
    assert (sorted(cache._free), cache.size, engine.runner._promised) == (list(range(1, 13)), 13, 0)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("tokens", [1, 4 * PAGE])
def test_a_small_cache_changes_no_sample(family, tokens):
    model = model_of(family)
    requests = [request(PAGE + 1, copies=5, limit=3), request(4, limit=3, seed=1)]
    small = engine_of(model, cache_tokens=tokens)
    expected = [one.tokens for one in finish(engine_of(model), *requests)]
    assert [one.tokens for one in finish(small, *requests)] == expected
    if family == "llama":
        assert small.runner.cache.size - 1 <= max(2, tokens // PAGE)  # one sequence needs two


@pytest.mark.parametrize("lora", [False, True])
def test_a_request_after_a_push_sees_nothing_of_the_old_weights(lora):
    model = model_of()
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    engine, asked = engine_of(model), request(PAGE + 1, limit=16)
    finish(engine, asked)
    running = submit(engine, asked)
    engine.step()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.detach().add_(torch.randn_like(weight) / 10)
    engine.weights_changed()
    after = finish(engine, asked)
    assert_as_plain_passes(model, after + finish(engine, *map(next_turn, running)))
    assert [len(one.tokens) for one in running] == [16, 16]
    assert after[0].log_probs[0] != running[0].log_probs[0]


def test_a_page_keeps_nothing_of_its_last_use():
    engine = engine_of(model := model_of())
    finish(engine, request(9))
    engine.weights_changed()
    with torch.inference_mode():
        for layer in engine.runner.cache.layers:
            layer.values[:, 1:] = torch.nan
    assert_as_plain_passes(model, finish(engine, request(2, limit=PAGE)))


def test_bfloat16_stays_near_a_plain_pass():
    model = model_of().bfloat16()
    assert_as_plain_passes(model, finish(engine_of(model), request(PAGE - 3, limit=16)), atol=0.15)


def test_top_p_draws_from_the_nucleus_alone():
    logits = torch.tensor([0.05, 0.5, 0.1, 0.3, 0.05]).log().expand(5, -1)
    tokens, log_probs = draw(logits, [0.0, 0.62, 0.63, 1.0, None], temperature=1, top_p=0.7)
    assert tokens == [1, 1, 3, 1, 1]
    assert torch.tensor(log_probs).exp().tolist() == pytest.approx([5 / 8, 5 / 8, 3 / 8, 5 / 8, 5 / 8])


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

    first = submit(engine, request(PAGE - 5, limit=12))
    for _ in range(5):
        engine.step()
    later = finish(engine, request(3, copies=3), request(PAGE, copies=1))  # for which the cache moves
    later += finish(engine, *map(next_turn, first))
    assert RecordedGraph.replays >= 7
    assert_as_plain_passes(model, first + later)
