"""The trainer's forward and backward passes against plain ones, family by family."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from recipes.made_up_episodes import episode_of, plain_scores, trace_of, traces_of

from shoal.integrations.transformers import nucleus_floor
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._model import memory
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._training import block_attention, logits, packed_attention
from shoal.recipes.grpo._training.batch import batch_to_score
from shoal.recipes.grpo._training.logits import Distribution, chunked_log_probs
from shoal.recipes.grpo._training.scorer import Scorer
from shoal.rollouts import Episode

OPTIONS = Options(temperature=0.7, dtype="float32", micro_batch_tokens=1000)
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
WINDOW = {"sliding_window": 5}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
QWEN = MIXED | {"use_sliding_window": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SETTINGS = {
    "cohere": {"logit_scale": 0.3},
    "gemma3_text": MIXED | {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "llama": {"tie_word_embeddings": True},
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "olmo3": MIXED,
    "phi3": WINDOW,
    "qwen2": QWEN,
    "qwen3": QWEN,
    "qwen3_moe": WINDOW | EXPERTS | {"use_sliding_window": True},
    "smollm3": QWEN,
}
PADDED = {
    "gemma2": MIXED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gpt2": {},
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"moe_layers": [], "intermediate_size_mlp": 16, "attention_chunk_size": 5},
    "qwen2_moe": QWEN | EXPERTS | {"shared_expert_intermediate_size": 16},  # its window is in its mask alone
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
QUICK = {"llama", "gemma3_text", "phi", "qwen3_5_text"}


def saved_model(folder, family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | (SETTINGS | PADDED).get(family, {}) | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    return Pretrained(family, folder)


def ragged():
    """Groups of single turns; of turns with tool output and rewritten history; and that share nothing."""
    rng = np.random.default_rng(0)

    def some(*lengths):
        return [rng.integers(1, 50, length).tolist() for length in lengths]

    first, second, third = some(7, 3, 1)
    rewritten = Episode([trace_of(second, *some(2)), trace_of([*second, 4], *some(1, 2, 3))])
    return [
        [episode_of(first, sampled) for sampled in some(9, 1, 4)],
        [episode_of(second, *some(2, 6, 3)), rewritten, episode_of([*second, 5, 6], *some(1))],
        [episode_of([1, 2], *some(2, 1, 1)), Episode(), episode_of([2], *some(1))],
        [episode_of(third, sampled) for sampled in some(1, 1, 1)],
    ]


def scorer_of(start, **options):
    scorer = Scorer(start, dataclasses.replace(OPTIONS, **options), learns=False)
    scorer.model.requires_grad_(True)
    return scorer


def scores_of(scorer, groups):
    """For each trace in order, a row of log-probabilities and one of entropy."""
    batch, found = batch_to_score(groups), {}
    for part in scorer.plan(batch)[0]:
        both = torch.stack(scorer.scores(batch, part), dim=1)
        for [tail], length, rows in zip(part.sequences, part.lengths, both, strict=True):
            found[id(tail)] = rows[:, :length]
    return [found[id(tail)] for tails in batch.tails for tail in tails]


def assert_as_plain(scorer, plain, groups):
    results, one_by_one = [], [plain_scores(plain, one, OPTIONS.temperature) for one in traces_of(groups)]
    for model, scores in (scorer.model, scores_of(scorer, groups)), (plain, one_by_one):
        scores = torch.cat(scores, dim=1)
        loss = scores[0] @ torch.linspace(-1, 1, scores.shape[1])
        results.append((scores, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)))
    torch.testing.assert_close(*results, atol=5e-4, rtol=1e-3)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tiny inputs take several of each."""
    for name, value in {"_CHUNK": 400, "_CACHED": 150, "_FEWEST_COLUMNS": 16, "_KEPT_BYTES": 0}.items():
        monkeypatch.setattr(logits, name, value)
    monkeypatch.setattr(block_attention, "_BLOCK", 4)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK else pytest.mark.slow)
        for family in sorted({*packed_attention.FAMILIES, *PADDED})
    ],
)
def test_a_pass_equals_plain_ones(tmp_path, monkeypatch, family):
    start, groups = saved_model(tmp_path, family), ragged()
    scorer, plain = scorer_of(start), start.model(attn_implementation="eager")
    assert scorer.packs == (family not in PADDED)
    assert_as_plain(scorer, plain, groups)
    assert scorer._scores._is_linear  # so the whole logits were never made
    assert not scorer._recomputes

    monkeypatch.setattr(memory, "room", lambda device: 0)
    assert_as_plain(scorer, plain, groups)
    assert scorer._recomputes


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_two_sequences_in_a_pass_stay_apart_with_linear_attention_too(tmp_path, family):
    scorer, groups = scorer_of(saved_model(tmp_path, family)), ragged()
    assert len(scorer.plan(batch_to_score(groups))[0]) == 1
    before = scores_of(scorer, groups)
    groups[0][0].traces[0].tokens[7:] = [7] * 9
    after = scores_of(scorer, groups)
    assert not torch.allclose(before[0], after[0])
    torch.testing.assert_close(after[1:], before[1:], atol=1e-5, rtol=0)


def test_a_prefix_is_computed_once_and_tool_output_gets_no_logits(tmp_path):
    scorer, seen = scorer_of(saved_model(tmp_path, "llama")), []
    scorer._scores.register_forward_pre_hook(lambda _, arguments: seen.append(arguments))
    scores_of(scorer, [[episode_of([1] * 20 + [reset], [2, 0], [3] * 10, [0]) for reset in range(4)]])
    [(inputs, places, _)] = seen
    assert (inputs["input_ids"].numel(), len(places)) == (20 + 4 * 13, 4 * 3)


def test_adapters_on_a_tied_head(tmp_path):
    start = saved_model(tmp_path, "llama")
    scorer, plain = (scorer_of(start, lora=2, lora_alpha=6, lora_targets="lm_head,v_proj") for _ in range(2))
    for one in scorer, plain:
        torch.manual_seed(0)
        torch.nn.init.normal_(one.model.lm_head.lora_B["default"].weight)
    plain.model.set_attn_implementation("eager")
    assert scorer.model.lm_head.scaling == {"default": 3}
    assert_as_plain(scorer, plain.model, ragged())
    assert scorer._scores._is_linear


def test_a_head_of_an_unknown_kind_is_left_to_its_model(tmp_path):
    start = saved_model(tmp_path, "llama")
    scorer, plain = scorer_of(start), start.model()
    for model in scorer.model, plain:
        model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.relu()))
    assert_as_plain(scorer, plain, ragged())


def test_the_gpus_kernel_is_asked_for_the_same_attention(tmp_path, monkeypatch):
    def as_documented(
        query, key, value, of_queries, of_keys, max_q, max_k, *, scale, window_size, enable_gqa
    ):
        assert (max_q, max_k, of_keys.dtype) == (of_queries.diff().max(), of_keys.diff().max(), torch.int32)
        (left, right), outputs = window_size, []
        pairs = (query, of_queries), (key, of_keys), (value, of_keys)
        for segment in zip(*(one.tensor_split(bounds[1:-1].long()) for one, bounds in pairs), strict=True):
            places = torch.arange(len(segment[1]))
            ahead = places - places[-len(segment[0]) :, None]
            mask = (ahead <= right) & ((ahead >= -left) | (left < 0))
            heads_first = (one.transpose(0, 1) for one in segment)
            attend = torch.nn.functional.scaled_dot_product_attention
            outputs.append(attend(*heads_first, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
        return torch.cat(outputs)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", as_documented)
    monkeypatch.setattr(packed_attention, "_in_blocks", packed_attention._in_one_kernel)
    start = saved_model(tmp_path, "qwen3")
    assert_as_plain(scorer_of(start), start.model(), ragged())


def test_attention_in_bfloat16_is_precise_when_scores_are_large(monkeypatch):
    """Qwen 2's keys have a large bias. Rounded as they are, such scores would be off by about 1."""
    monkeypatch.setattr(block_attention, "_BLOCK", 64)
    torch.manual_seed(0)
    query, key, value = (torch.randn(100, heads, 64) for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = 64
    halves = [one.bfloat16() for one in (query, key, value)]
    blocks = block_attention.Blocks([100], [100], None, torch.bfloat16)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(one.float().transpose(0, 1) for one in halves), is_causal=True, scale=0.1, enable_gqa=True
    )
    ours = block_attention.attend_in_blocks(*halves, blocks, 0.1)
    torch.testing.assert_close(ours.float(), exact.transpose(0, 1), atol=0.03, rtol=0)


def test_passes_shrink_with_the_memory(tmp_path, monkeypatch):
    scorer = scorer_of(saved_model(tmp_path, "llama"), micro_batch_tokens=None)
    batch = batch_to_score([[episode_of([1] * 4, [2] * 30)] * 2] * 4)
    assert len(scorer.plan(batch)[0]) == 1
    monkeypatch.setattr(memory, "room", lambda device: 100 * scorer._token_bytes)
    assert len(scorer.plan(batch)[0]) == 4


def sorted_nucleus(logits, top_p):
    ordered, order = logits.softmax(dim=1).sort(dim=1, descending=True)
    return torch.empty_like(logits, dtype=torch.bool).scatter(
        1, order, ordered.cumsum(dim=1) - ordered < top_p
    )


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95])
def test_the_nucleus_is_that_of_a_full_sort_for_flat_and_peaked_rows(top_p):
    torch.manual_seed(0)
    logits = torch.randn(6, 3000) * torch.tensor([0.1, 1, 2, 3, 5, 20])[:, None]
    assert torch.equal(logits >= nucleus_floor(logits, top_p), sorted_nucleus(logits, top_p))


@pytest.mark.parametrize("kept_bytes", [0, 10**6])
def test_top_p_renormalises_and_keeps_the_sampled_token(monkeypatch, kept_bytes):
    monkeypatch.setattr("shoal.recipes.grpo._training.logits._KEPT_BYTES", kept_bytes)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((30, 4), (50, 4), (50,))]
    tokens = torch.randint(50, (30,))
    logits = 3 * torch.tanh(torch.nn.functional.linear(*leaves) * 0.8 / 3)
    kept = sorted_nucleus(logits, 0.8)
    assert 0 < kept[range(30), tokens].sum() < 30
    kept[range(30), tokens] = True
    plain = logits.masked_fill(~kept, -torch.inf).log_softmax(dim=1)[range(30), tokens]
    ours, _ = chunked_log_probs(*leaves, tokens, Distribution(0.8, 3, 0.8))
    results = [(one, torch.autograd.grad(one @ torch.linspace(-1, 1, 30), leaves)) for one in (ours, plain)]
    torch.testing.assert_close(*results)
