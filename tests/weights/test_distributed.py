"""Real FSDP2 and DTensors, and the route over a process group."""

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from distributed_actors import PADDING, FusedLlama, LlamaTrainer, Rank, build_mlp
from tensor_values import poison

import shoal
from shoal import weights

# One process imports these, and all the workers are forked from it.
FORKED = {"threads": 1, "preload": ["distributed_actors", "transformers.models.llama.modeling_llama"]}


@pytest.fixture(scope="module", autouse=True)
def _tests_travel_by_value(request):
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(scope="module")
def four(cluster):
    return cluster.spawn(Rank, 4, **FORKED)()


def test_a_llama_under_fsdp2_lands_in_a_fused_tensor_parallel_layout(cluster):
    trainer = cluster.spawn(LlamaTrainer, 3, **FORKED)()
    sampler = cluster.spawn(FusedLlama, 2, **FORKED)(shoal.each([0, 1]))
    channel = weights.connect(trainer, "weights", sampler, "weights")
    for step in range(3):
        if step == 1:
            trainer.all("run")(lambda actor: weights.share(actor.model))
        trainer.all("step")()
        channel.push().result()
        whole = {name: value.bfloat16() for name, value in trainer.all("gathered")().result()[0].items()}
        for rank, (layers, embedding, norm) in enumerate(sampler.all("tensors")().result()):
            padded = torch.nn.functional.pad(whole["lm_head.weight"], (0, 0, 0, 27), value=PADDING)
            assert torch.equal(embedding, padded.chunk(2)[rank])
            assert torch.equal(norm, whole["model.norm.weight"])
            for number, layer in enumerate(layers):
                own = {name.split(".")[-2]: value for name, value in whole.items() if f".{number}." in name}
                for fused, parts in ("qkv", "qkv"), ("gate_up", ["gate", "up"]):
                    assert torch.equal(
                        layer[fused], torch.cat([own[f"{p}_proj"].chunk(2)[rank] for p in parts])
                    )
                for name in "o", "down":
                    assert torch.equal(layer[name], own[f"{name}_proj"].chunk(2, 1)[rank])
                assert torch.equal(layer["norms"][0], own["input_layernorm"])
                assert torch.equal(layer["norms"][1], own["post_attention_layernorm"])
    trainer.stop()
    sampler.stop()


@pytest.mark.parametrize("hidden", [8, 6, 2])
def test_fsdp2_with_tensor_parallelism_on_either_side(four, hidden):
    def build(actor):
        build_mlp(actor, 0, hidden, data_ranks=2)
        actor.plain = {name: poison(value.shape) for name, value in actor.weights().items()}

    def as_built(actor):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(5, hidden), torch.nn.Linear(hidden, 1)).state_dict()

    four.all("run")(build).result()
    weights.connect(four, "weights", four[3], lambda actor: actor.plain).push().result()
    expected = as_built(None)
    torch.testing.assert_close(
        four[3].one("run")(lambda actor: actor.plain).result(), expected, rtol=0, atol=0
    )

    four.all("run")(build_mlp, 1, hidden, 2)
    weights.connect(four[3], lambda actor: actor.plain, four, "weights").push().result()
    torch.testing.assert_close(four.all("gathered")().result()[0], dict(expected), rtol=0, atol=0)


def test_a_strided_shard_is_several_boxes_and_a_partial_sum_is_refused(four):
    def build(actor):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial
        from torch.distributed.tensor.placement_types import _StridedShard

        mesh = init_device_mesh("cpu", (4,))
        local = torch.tensor([actor.rank, actor.rank + 4])
        actor.strided = DTensor.from_local(
            local, mesh, [_StridedShard(0, split_factor=2)], shape=(8,), stride=(1,)
        )
        actor.partial = DTensor.from_local(local, mesh, [Partial()])
        actor.plain = poison([8], torch.int64)

    four.all("run")(build).result()
    weights.connect(four, lambda actor: {"w": actor.strided}, four, lambda actor: {"w": actor.plain}).push()
    assert four[0].one("run")(lambda actor: actor.plain.tolist()).result() == list(range(8))
    with pytest.raises(shoal.Error, match="'w' is a partial sum"):
        weights.connect(four, lambda actor: {"w": actor.partial}, four, lambda actor: {"w": actor.plain})


@pytest.mark.parametrize("lazy", [False, True])
def test_replicas_that_differ_are_refused_at_every_end_of_a_group(four, lazy):
    def push_twice(actor):
        own = {"same": torch.arange(5.0), "w": torch.arange(90.0) * (actor.rank < 3)}
        if actor.rank < 3:
            end = weights.Sender((lambda: iter(own.items())) if lazy else own, group=dist.group.WORLD)
        else:
            end = weights.Receiver(own, group=dist.group.WORLD)
        descriptions = [None] * 4
        dist.all_gather_object(descriptions, end.describe())
        end.connect(descriptions)
        push = end.send if actor.rank < 3 else end.receive
        own["w"] += actor.rank == 2
        with pytest.raises(shoal.Error, match="give different values for weight 'w'"):
            push()
        assert lazy or actor.rank < 3 or not own["w"].any()
        own["w"] -= float(actor.rank == 2)
        return push().version, own["w"][-1].item()

    assert four.all("run")(push_twice).result() == [(1, 89)] * 4


def over_the_group(actor, lazy, staging_bytes):
    """Ranks 0 and 1 send halves by rows. Ranks 2 and 3 receive halves by columns, or yield whole tensors."""
    from shoal.weights._transport import process_group

    process_group.staging_bytes = staging_bytes
    torch.manual_seed(0)
    whole = {"w": torch.randn(100, 200), "bias": torch.randn(7), "count": torch.tensor(3)}
    half = actor.rank % 2
    if actor.rank < 2:
        own = whole | {"w": weights.Shard(whole["w"][50 * half :][:50], (100, 200), (50 * half, 0))}
        end = weights.Sender((lambda: iter(own.items())) if lazy else own, delta=True, group=dist.group.WORLD)
    else:
        columns = torch.zeros(100, 100, dtype=torch.bfloat16).T
        own = {"w": weights.Shard(columns, (100, 200), (0, 100 * half)), "count": torch.tensor(0)}
        end = weights.Receiver(None if lazy else own, group=dist.group.WORLD)
    descriptions = [None] * 4
    dist.all_gather_object(descriptions, end.describe())
    end.connect(descriptions)

    moved = []
    for step in range(5):
        whole["w"].view(-1)[step :: 50 if step != 2 else 1] += 1
        whole["count"] += 1
        if actor.rank < 2:
            end.send()
        elif lazy:
            torch.testing.assert_close(dict(end.tensors()), whole, rtol=0, atol=0)
        else:
            if (step, half) == (4, 0):
                columns[5, 5] = 0
            moved.append(end.receive().bytes_moved)
            assert torch.equal(columns, whole["w"].chunk(2, 1)[half].bfloat16())
            assert own["count"] == whole["count"]
    actor.end, actor.own = end, own
    return end.version, moved


@pytest.mark.parametrize("staging_bytes", [1000, 64 << 20])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_process_group_carries_shards_casts_deltas_and_loaders(four, lazy, staging_bytes):
    versions, moved = zip(*four.all("run")(over_the_group, lazy, staging_bytes).result(), strict=True)
    assert versions == (5,) * 4
    if not lazy and staging_bytes > 1000:
        assert [size < 0.07 * 20_000 for size in moved[2]] == [False, True, False, True, False]


def test_a_rank_that_refuses_over_a_process_group_leaves_the_targets_whole(four):
    def attempt(actor):
        if actor.rank == 1:
            del actor.own["w"]
        try:
            actor.end.send() if actor.rank < 2 else actor.end.receive()
        except shoal.Error as error:
            return "now missing" if "now missing" in str(error) else "did not join" in str(error)

    four.all("run")(over_the_group, False, 1000).result()
    assert four.all("run")(attempt).result() == [True, "now missing", True, True]
    assert four[2:].all("run")(lambda actor: actor.end.complete).result() == [True, True]
