"""vLLM is given a checkpoint's names and shapes, also where transformers changes them as it loads."""

import contextlib
import random
import types

import pytest
import safetensors.torch
import torch
import transformers
from recipes.conftest import save_tiny_model
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Shard, _StridedShard
from transformers.core_model_loading import revert_weight_conversion
from vllm_models import on_ranks

from shoal.integrations.openrlhf._tensors import as_in_checkpoint, gathered, partitions, saved_tensors
from shoal.integrations.vllm._checkpoint import Checkpoint
from shoal.integrations.vllm._tracing import tracing
from shoal.recipes.grpo._model.pretrained import Pretrained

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
    """A model as a trainer holds it, and its checkpoint: the language model's tensors."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    MODELS[request.param]().save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    model = Pretrained(request.param, folder).model()
    assert dict(model.named_parameters()).keys() - tensors.keys()
    return model, {name: one for name, one in tensors.items() if "visual" not in name}


def test_a_models_own_memory_is_sent(saved):
    model, expected = saved
    sent = {
        name: one[0].tensor if isinstance(one, list) else one for name, one in Checkpoint(model)().items()
    }
    torch.testing.assert_close(sent, expected)
    own = {one.untyped_storage().data_ptr() for one in model.parameters()}
    assert {one.untyped_storage().data_ptr() for one in sent.values()} == own


def test_experts_that_are_cut_twice_along_one_axis_are_not_gathered():
    """As FSDP2 does over expert parallelism."""
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=8))
    expected = as_in_checkpoint(model, dict(model.named_parameters()))

    def check(rank):
        mesh = torch.distributed.init_device_mesh("cpu", (2, 2))
        experts = model.model.layers[0].mlp.experts
        for name, whole in list(experts.named_parameters()):
            local = whole.data.chunk(2)[rank % 2].chunk(2)[rank // 2]
            placements = [_StridedShard(0, split_factor=2), Shard(0)]
            setattr(experts, name, torch.nn.Parameter(DTensor.from_local(local, mesh, placements)))
        checkpoint = Checkpoint(model)
        assert not checkpoint.gathered
        own = {name: one[0].tensor for name, one in checkpoint().items() if ".experts." in name}
        own = {name: one for name, one in own.items() if one.numel()}
        assert len(own) == 2 * 3
        torch.testing.assert_close(own, {name: expected[name] for name in own})

    assert on_ranks(4, check) == [0] * 4


def test_openrlhf_sends_a_routers_bias_but_no_table_of_positions():
    config = transformers.Glm4MoeConfig(
        **TEXT, head_dim=8, first_k_dense_replace=0, n_routed_experts=8, moe_intermediate_size=8
    )
    names = saved_tensors(transformers.Glm4MoeForCausalLM(config))
    assert "model.layers.0.mlp.gate.e_score_correction_bias" in names
    assert not [name for name in names if "inv_freq" in name]


def test_tensors_that_the_checkpoint_joins_are_made_at_each_push():
    from transformers.core_model_loading import Chunk, WeightConverter

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    model._weight_conversions = [WeightConverter("gate_up_proj", ["gate_proj", "up_proj"], [Chunk()])]
    checkpoint, mlp = Checkpoint(model), model.model.layers[0].mlp
    mlp.up_proj.weight.data += 1
    joined = checkpoint()["model.layers.0.mlp.gate_up_proj.weight"]
    assert torch.equal(joined, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))


@pytest.mark.parametrize("seed", range(3))
def test_a_view_is_traced_to_its_own_elements_or_not_at_all(seed):
    rng, found = random.Random(seed), 0

    def step(tensor):
        axis, other = rng.randrange(tensor.ndim), rng.randrange(tensor.ndim)
        start = rng.randrange(size := tensor.size(axis))
        length = rng.randint(1, size - start)
        return rng.choice(
            [
                lambda one: one.narrow(axis, start, length),
                lambda one: one.select(axis, start).unsqueeze(other),
                lambda one: one.transpose(axis, other),
                lambda one: one.contiguous(),
                lambda one: one.clone(),
                lambda one: one.flatten(min(axis, other), max(axis, other)),
                lambda one: one[::2],
                lambda one: one.flip(axis),
            ]
        )

    for _ in range(100):
        shape = [rng.randint(1, 4) for _ in range(3)]
        whole = real = torch.arange(float(torch.Size(shape).numel())).view(shape)
        with tracing() as tracer:
            view = tracer.follow("w", whole.to("meta"))
            for _ in range(4):
                change = step(view)
                view, real = change(view), change(real)
        assert tracer.keys_of(view) == {"w"}
        if box := tracer.box_of(view):
            part = whole[tuple(slice(at, at + size) for at, size in zip(box.offset, box.extent, strict=True))]
            assert torch.equal(box.with_view_axes(part), real)
            assert torch.equal(box.with_input_axes(real), part)
            found += 1
    assert 20 < found < 100


def test_openrlhfs_trainer(saved):
    model, expected = saved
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


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_zero_3s_partitions_make_up_the_checkpoint_or_are_declined(saved, ranks, monkeypatch):
    model, expected = saved
    monkeypatch.setattr(torch.distributed, "get_rank", lambda rank: rank)

    def partitioned(tensor, rank):
        padded = torch.cat([tensor.data.flatten(), torch.zeros(-tensor.numel() % ranks)])
        return types.SimpleNamespace(
            ds_tensor=padded.chunk(ranks)[rank], shape=(0,), ds_shape=tensor.shape, ds_process_group=rank
        )

    whole = dict(model.named_parameters())
    parts = [partitions(model, {n: partitioned(one, r) for n, one in whole.items()}) for r in range(ranks)]
    if parts[0] is None:
        kept = {id(tensor) for tensor in whole.values()}
        assert not all(id(one) in kept for one in revert_weight_conversion(model, dict(whole)).values())
        return
    made = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    for name, shards in (pair for part in parts for pair in part.items()):
        assert 1 <= len(shards) <= 2 * made[name].ndim
        for shard in shards:
            box = zip(shard.offset, shard.tensor.shape, strict=True)
            made[name][tuple(slice(start, start + size) for start, size in box)] += shard.tensor
    torch.testing.assert_close(made, expected)
