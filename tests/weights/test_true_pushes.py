"""A push that succeeds has changed the model, to the one value that the source has."""

import numpy as np
import pytest
import torch
from local_ends import join, push, together
from weight_actors import Store
from weight_values import POISON, model, version_of

import shoal
from shoal import weights


def values(*shape, version=1):
    return torch.from_numpy(model(version, shape=shape, dtype="float32")["w"])


@pytest.mark.parametrize(
    "copy",
    [
        lambda own: own.to(torch.bfloat16),
        lambda own: own.clone()[:],
        lambda own: own.T.contiguous().T,
        lambda own: own.numpy().astype("float16"),
        lambda own: own.numpy().copy()[:],
        lambda own: torch.from_numpy(own.numpy().copy()),
        lambda own: own.double().float().numpy(),
        lambda own: weights.Shard(own.clone(), (4, 6), (0, 0)),
    ],
)
def test_a_target_that_gives_copies_is_refused(copy):
    own = values(4, 6, version=POISON)
    with pytest.raises(shoal.Error, match="a new copy of 'w' each time"):
        weights.Receiver(lambda: {"bias": own[:0], "w": copy(own)}).describe()


@pytest.mark.parametrize(
    "view",
    [
        lambda own: own.detach().to(torch.float32),
        lambda own: own.numpy(),
        lambda own: torch.from_numpy(own.numpy()),
        lambda own: np.from_dlpack(own),
        lambda own: torch.frombuffer(own.numpy(), dtype=torch.float32).view(4, 6),
    ],
)
def test_views_and_borrowed_memory_are_not_copies(view):
    own = values(4, 6, version=POISON)
    push(*join(weights.Sender({"w": values(4, 6)}), weights.Receiver(lambda: {"w": view(own)})))
    assert torch.equal(own, values(4, 6))


def test_copies_are_refused_even_if_the_target_keeps_them():
    own, kept = values(3, version=POISON), {}

    def cast():
        kept["w"] = own.to(torch.bfloat16)
        return kept

    with pytest.raises(shoal.Error, match="a new copy of 'w'"):
        weights.Receiver(cast).describe()


def test_a_target_that_begins_to_give_copies_is_refused_at_that_push():
    layer = torch.nn.Linear(8, 8, bias=False)
    receiver = weights.Receiver(lambda: {"w": layer.weight.detach().to(torch.float32)})
    sender, _ = join(weights.Sender({"w": values(8, 8)}), receiver)
    push(sender, receiver)
    layer.half()
    _, error = together(sender.send, receiver.receive)
    assert "a new copy of 'w'" in str(error)
    assert (receiver.version, receiver.complete) == (1, True)


def test_only_shards_that_are_the_same_box_are_compared():
    def half(rank, version=1):
        rows = slice(rank % 2 * 2, rank % 2 * 2 + 2)
        return {"w": weights.Shard(values(4, 3, version=version)[rows], (4, 3), (rows.start, 0))}

    target = {"w": values(4, 3, version=POISON)}
    push(*join(*(weights.Sender(half(rank)) for rank in range(4)), weights.Receiver(target)))
    assert torch.equal(target["w"], values(4, 3))
    *senders, receiver = join(
        *(weights.Sender(half(rank, version=1 + (rank == 3))) for rank in range(4)), weights.Receiver(target)
    )
    assert "different values for weight 'w'" in str(
        together(*(s.send for s in senders), receiver.receive)[-1]
    )


def test_a_channel_names_the_ranks_that_differ_and_only_from_says_which_counts(cluster):
    source, target = cluster.spawn(Store, 3, name="stages")(), cluster.spawn(Store)()
    source.all(Store.load)(lambda: model(1) | model(shoal.context().rank, ["norm.mean"]))
    target.all(Store.load)(model, POISON, ["w", "norm.mean"])
    with pytest.raises(shoal.Error, match=r"stages\[0\] and stages\[1\] give different .* 'norm.mean'"):
        weights.connect(source, "weights", target, "weights").push().result()
    assert target.one(Store.version)().result() == POISON
    weights.connect(source, "weights", target, "weights", only_from={"*.mean": 2}).push()
    held = target.one(Store.weights)().result()
    assert {name: version_of({name: array}) for name, array in held.items()} == {"w": 1, "norm.mean": 2}
    with pytest.raises(ValueError, match="3 ranks of stages"):
        weights.connect(source, "weights", target, "weights", only_from={"*": 3})


@pytest.mark.parametrize("extra", [None, {"scale": 1.0}, b"bytes", 3, torch.eye(2).to_sparse()])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_entry_that_is_no_tensor_matters_only_if_a_target_wants_it(extra, is_lazy):
    def sender(name):
        state = {name: extra, "w": values(3)}
        return weights.Sender((lambda: iter(state.items())) if is_lazy else state)

    target = {"w": values(3, version=POISON)}
    push(*join(sender("scale"), weights.Receiver(target)))
    assert torch.equal(target["w"], values(3))

    giver, loader = join(sender("layer._extra_state"), weights.Receiver())
    assert list(together(giver.send, lambda: dict(loader.tensors()))[1]) == ["w"]

    for receiver in weights.Receiver(target | {"scale": values(1, version=POISON)}), weights.Receiver():
        with pytest.raises(shoal.Error, match=r"weight 'scale' is a .*, not a dense tensor"):
            join(sender("scale"), receiver)
