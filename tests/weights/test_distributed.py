"""Real FSDP2 and DTensors, and the route over a process group."""

from contextlib import closing

import cloudpickle
import pytest
import torch
from distributed_actors import PADDING, FusedLlama, LlamaTrainer, ParallelMlp, Rank, build_mlp
from forking import forked
from prelude import touch, wait_for
from tensor_values import poison
from transport_suite import GivenGroup, TransportSuite, ranks_of

import shoal
from shoal import weights

FORKED = forked("distributed_actors", "transport_suite", "transformers.models.llama.modeling_llama")


@pytest.fixture(scope="module", autouse=True)
def _tests_travel_by_value(request):
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(scope="module")
def four(cluster):
    return cluster.spawn(Rank, 4, **FORKED)()


@pytest.mark.usefixtures("four")  # or the process that they are forked from would end with this test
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


@pytest.mark.usefixtures("four")
@pytest.mark.parametrize("options", [{}, {"snapshot": True}, {"transport": "gloo"}], ids=str)
def test_fsdp2_feeds_a_pool_of_tensor_parallel_members(cluster, tmp_path, options):
    def step(value):
        trainer.all("run")(fill, value).result()

    def fill(actor, value):
        for tensor in actor.weights().values():
            local = tensor.to_local()
            local.copy_(torch.arange(local.numel()).view_as(local) + 100 * actor.rank + 1000 * value)

    def push(value):
        step(value)
        pushed = {name: one.tolist() for name, one in trainer.all("gathered")().result()[0].items()}
        report = channel.push().result()
        step(-1)
        return report, (report.version, pushed)

    def held(actor):
        return weights.version(), {name: one.tolist() for name, one in actor.gathered().items()}

    trainer = cluster.spawn(Rank, 2, **FORKED)()
    trainer.all("run")(build_mlp, 0, 6, 2).result()
    engines = cluster.spawn(ParallelMlp, {"dp": 2, "tp": 2}, **FORKED)(tmp_path)
    pool = engines.pool("dp")
    with closing(weights.connect(trainer, "weights", pool, "weights", **options)) as channel:
        report, expected = push(1)
        assert pool.all("run")(held).result() == [expected] * 2
        assert options.get("transport") in {None, *report.transports}

        busy = pool.call("run")(lambda _: (touch(tmp_path / "in"), wait_for(tmp_path / "go")))
        wait_for(tmp_path / "in")
        _, expected = push(2)  # which that member gets from a snapshot
        touch(tmp_path / "go")
        busy.result()
        assert pool.all("run")(held).result() == [expected] * 2

        _, expected = push(3)
        assert pool.all("run")(held).result() == [expected] * 2
        trainer.stop()
        pool.resize(3).result()  # so only a peer can feed the new one
        assert pool.all("run")(held).result() == [expected] * 3
    engines.stop()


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


class TestAProcessGroup(TransportSuite):
    @pytest.fixture
    def transport(self, four):
        with closing(GivenGroup(ranks_of(four), "cpu", lambda: shoal.torch_group([four]))) as transport:
            yield transport
