"""Torch tensors and real models."""

import pytest
from forking import forked
from weight_actors import Store
from weight_values import poison, values

from shoal import Error, weights


@pytest.fixture(scope="module")
def pair(cluster):
    mesh = cluster.spawn(Store, 2, **forked("transformers.models.gpt2.modeling_gpt2"))()
    return mesh[0], mesh[1]


def run(mesh, function, *args):
    return mesh.one(Store.run)(function, *args).result()


def test_views_and_small_types_on_either_side(pair):
    def make(actor, is_source):
        import torch

        def grid(dtype):
            return (torch.arange(12).reshape(3, 4) if is_source else torch.full((3, 4), -1)).to(dtype)

        def strided(tensor):
            return torch.zeros(8, 3, dtype=tensor.dtype)[::2].T.copy_(tensor)

        actor.tensors = {
            "bf16": strided(grid(torch.bfloat16)) if is_source else grid(torch.bfloat16),
            "fp8": grid(torch.float8_e4m3fn) if is_source else strided(grid(torch.float8_e4m3fn)),
            "scalar": grid(torch.int64)[2, 3],
            "conjugate": (grid(torch.complex64) * 1j).conj(),
            "from NumPy": values(2, 1, "f4") if is_source else torch.tensor(poison(2, "f4")),
            "to NumPy": torch.tensor(values(2, 2, "f4")) if is_source else poison(2, "f4"),
        }

    source, target = pair
    run(source, make, True)
    run(target, make, False)
    weights.connect(source, Store.weights, target, Store.weights).push()
    assert target.one(Store.read)().result() == source.one(Store.read)().result()


def test_parameters_of_a_subclass(pair):
    def make(actor, array):
        import torch

        class Loadable(torch.nn.Parameter):
            pass

        actor.tensors = {"w": Loadable(torch.tensor(array))}

    source, target = pair
    run(source, make, values(6, 1))
    run(target, make, poison(6))
    weights.connect(source, Store.weights, target, Store.weights).push()
    assert target.one(Store.read)().result() == {"w": values(6, 1).tolist()}


def test_an_offloaded_weight_is_named(pair):
    def offloaded(_):
        import torch

        weight = torch.ones(2)
        weight.untyped_storage().resize_(0)
        return {"w": weight}

    with pytest.raises(Error, match="storage of weight 'w' has been freed"):
        weights.connect(pair[0], offloaded, pair[1], Store.weights)


def test_a_buffer_that_changes_in_training(pair):
    def make(actor):
        import torch

        actor.model = torch.nn.BatchNorm1d(1, momentum=1.0)

    def train(actor):
        actor.model(actor.model.weight.new_tensor([[1.0], [3.0]]))

    def state(actor):
        return actor.model.state_dict()

    def buffers(actor):
        return actor.model.running_mean.item(), actor.model.num_batches_tracked.item()

    source, target = pair
    run(source, make)
    run(target, make)
    channel = weights.connect(source, state, target, state)
    run(source, train)
    channel.push()
    assert run(target, buffers) == (2, 1)


@pytest.mark.parametrize("tied", [True, False])
def test_a_hugging_face_model(pair, tied):
    def make(actor, seed, tied):
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(seed)
        sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 1000}
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=tied)
        actor.model = GPT2LMHeadModel(config).eval()

    def forward(actor, learn=False):
        import torch

        tokens = torch.arange(8)[None]
        output = actor.model(tokens, labels=tokens)
        if learn:
            output.loss.backward()
            torch.optim.SGD(actor.model.parameters(), lr=0.1).step()
        return output.logits.tolist()

    def state(actor):
        return actor.model.state_dict()

    source, target = pair
    for made in source.one(Store.run)(make, 0, True), target.one(Store.run)(make, 1, tied):
        made.result()
    channel = weights.connect(source, state, target, lambda actor: dict(actor.model.named_parameters()))
    for _ in range(2):
        run(source, forward, True)
        assert run(target, forward) != run(source, forward)
        channel.push()
        assert run(target, forward) == run(source, forward)
