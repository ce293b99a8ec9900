"""Torch tensors, jagged tensors and TensorDicts. They share a module because importing torch is slow."""

import pytest
import torch
from data_actors import Runner
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torch_batches import Adapter, Step, Tagged

import shoal
from shoal import PerRank, context, rows, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|[Ss]parse invariant)")


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 4, env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"})()


def round_trips(mesh, batch, count):
    """Whole; cut; padded and shuffled; and cut again on workers, with ranks left empty."""
    shuffled = mesh.map(Runner.echo)(rows(batch, uneven="pad", cost=[row * 3 % 4 for row in range(count)]))
    futures = [
        mesh[0].one(Runner.echo)(batch),
        mesh.map(Runner.echo)(batch),
        shuffled,
        mesh[:3].map(Runner.echo)(shuffled),
        mesh.map(Runner.echo)(mesh[:2].map(Runner.echo)(batch)),
    ]
    return [future.result() for future in futures]


def assert_same(got, expected):
    assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
    assert got.tolist() == expected.resolve_conj().resolve_neg().tolist()


def test_three_rows_over_four_ranks_that_each_join_an_all_reduce(mesh):
    def total(piece):
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(own := piece.sum())
        torch.distributed.destroy_process_group()
        return {"rows": piece, "total": own.item()}

    result = mesh.map(Runner.apply)(torch.tensor([1, 2, 4]), total).result()
    assert result["rows"].tolist() == [1, 2, 4]
    assert result["total"] == (7, 7, 7, 7)


GRID = torch.arange(30.0).reshape(5, 6)
COMPLEX = torch.complex(GRID, GRID)
TENSORS = {
    "bf16": GRID.bfloat16(),
    "fp8 e4m3": GRID.to(torch.float8_e4m3fn),
    "fp8 e5m2": GRID.to(torch.float8_e5m2).T,
    "bool": GRID > 9,
    "conjugate": COMPLEX.conj(),
    "negated": COMPLEX.conj().imag,
    "transposed": GRID.T,
    "stepped": GRID[1::2, 1::3],
    "expanded": GRID[0].expand(5, 6),
    "no rows": GRID[:0],
    "empty rows": GRID[:, :0],
    "large": torch.arange(150_000).reshape(-1, 3).T,
    "subclass": GRID.as_subclass(Tagged),
}


@pytest.mark.parametrize("name", TENSORS)
def test_tensors_arrive_whole_and_by_rows(mesh, name):
    for back in round_trips(mesh, TENSORS[name], len(TENSORS[name])):
        assert_same(back, TENSORS[name])


def test_a_tensor_with_no_axes_is_not_a_column(mesh):
    result = mesh[:2].map(Runner.echo)({"x": GRID, "loss": torch.tensor(1.5).bfloat16()}).result()
    assert type(result["loss"]) is PerRank
    assert_same(result["loss"][1], torch.tensor(1.5).bfloat16())


def test_what_topk_returns_is_structure(mesh):
    top = mesh.map(Runner.apply)(GRID, lambda piece: piece.topk(2)).result()
    assert_same(top.values, GRID.topk(2).values)


@pytest.mark.parametrize("size", [3, 100_000])
def test_tied_tensors_stay_tied(mesh, size):
    def change_one(pair):
        pair[0].add_(1)
        return pair

    weight = torch.nn.Parameter(torch.zeros(size))
    for pair in mesh[:2].all(Runner.apply)((weight.detach(), weight), change_one).result():
        assert pair[1].min() == 1
        assert pair[0].data_ptr() == pair[1].data_ptr()
    assert not weight.any()


@pytest.mark.parametrize("make", [lambda: torch.nn.Parameter(GRID, False), lambda: Adapter(3)])
def test_a_parameter_keeps_its_class_and_attributes(mesh, make):
    parameter = make()
    parameter.split_axis = 1
    back = mesh.one(Runner.echo)(parameter).result()
    assert_same(back, parameter)
    assert (back.requires_grad, back.split_axis) == (parameter.requires_grad, 1)


def test_a_tensor_that_requires_grad_arrives_as_a_leaf(mesh):
    def gradient(piece):
        (piece * 2).sum().backward()
        return piece.grad

    tracked = torch.ones(5, requires_grad=True) * 3
    for source in tracked, mesh[:2].map(Runner.echo)(tracked):
        assert mesh.map(Runner.apply)(source, gradient).result().tolist() == [2] * 5


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_a_view_leaves_its_storage_behind(mesh, kind):
    view = torch.zeros(1000, 10).as_subclass(kind)[3]
    assert mesh.one(Runner.apply)(view, lambda got: got.untyped_storage().nbytes()).result() == 40


def test_a_tensor_whose_storage_was_freed_is_refused(mesh):
    offloaded = torch.ones(8)[2:]
    offloaded.untyped_storage().resize_(0)
    for argument in offloaded, rows(offloaded):
        with pytest.raises(ValueError, match=r"argument 1.*storage has been freed"):
            mesh.all(Runner.echo)(argument)


def test_a_module_and_a_sparse_tensor_arrive(mesh):
    layer = torch.nn.Linear(6, 2)
    assert mesh.one(Runner.apply)(layer, lambda layer: layer(torch.zeros(6))).result().equal(layer.bias)
    assert mesh.one(Runner.echo)(GRID.to_sparse()).result().to_dense().equal(GRID)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_is_not_cut_or_joined(mesh, layout):
    sparse, words = GRID.to_sparse(layout=layout), r"'graph'.*sparse tensor.*to_dense\(\).*shoal.whole"
    with pytest.raises(TypeError, match=words):
        mesh.map(Runner.echo)({"x": GRID, "graph": sparse})
    with pytest.raises(shoal.Error, match=words):
        mesh.map(Runner.apply)(GRID, lambda piece: {"graph": piece.to_sparse(layout=layout)}).result()
    joined = mesh[:2].map(Runner.echo)({"x": GRID, "graph": whole(sparse)}).result()
    assert [graph.to_dense().equal(GRID) for graph in joined["graph"]] == [True, True]


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_a_tensor_that_is_cut_keeps_its_attributes(mesh, kind):
    tensor = GRID.as_subclass(kind)
    tensor.unit = "nats"
    for back in round_trips(mesh, tensor, 5):
        assert_same(back, tensor)
        assert back.unit == "nats"


def jagged(lengths, layout=torch.jagged):
    parts = [torch.arange(length * 2.0).reshape(length, 2) + 100 * row for row, length in enumerate(lengths)]
    return torch.nested.nested_tensor(parts, layout=layout)


def as_lists(nested):
    return [row.tolist() for row in nested.unbind()]


NESTED = {
    "jagged": lambda: jagged([3, 0, 1, 4, 2]),
    "fewer rows than ranks": lambda: jagged([2, 1]),
    "transposed": lambda: jagged([3, 1, 4]).transpose(1, 2),
    "with holes": lambda: torch.nested.narrow(
        GRID, 1, torch.tensor([0, 1, 2, 0, 3]), torch.tensor([3, 1, 2, 6, 1]), layout=torch.jagged
    ),
    "made in inference mode": torch.inference_mode()(lambda: jagged([3, 1, 2])),
    "strided": lambda: jagged([3, 1, 2], torch.strided),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_tensors_arrive_whole_and_by_rows(mesh, name):
    nested = NESTED[name]()
    for back in round_trips(mesh, nested, nested.size(0)):
        assert back.layout == nested.layout
        assert as_lists(back) == as_lists(nested)


def test_a_jagged_tensor_that_requires_grad_arrives_as_a_leaf(mesh):
    leaves = mesh[:2].all(Runner.apply)(
        rows(jagged([2, 1]).requires_grad_()), lambda x: x.is_leaf and x.requires_grad
    )
    assert leaves.result() == [True, True]


def test_jagged_columns_of_equal_lengths_still_combine(mesh):
    tokens = jagged([3, 1, 2, 5, 4])
    for back in round_trips(mesh, (tokens, tokens * 2), 5):
        assert as_lists(back[0] + back[1]) == as_lists(tokens * 3)
    widths = mesh[:2].map(Runner.apply)(tokens, lambda piece: piece.to_padded_tensor(0).shape[1])
    assert widths.result() == (3, 5)


def episodes(count):
    return TensorDict(
        {
            "reward": torch.arange(count),
            "inner": TensorDict({"mask": torch.ones(count, 2, 3)}, [count, 2]),
            "text": NonTensorStack(*(NonTensorData([f"turn {row}"]) for row in range(count))),
        },
        [count],
    )


@pytest.mark.parametrize("count", [0, 2, 5])
def test_tensordicts_arrive_whole_and_by_rows(mesh, count):
    for back in round_trips(mesh, episodes(count), count):
        assert type(back) is TensorDict
        assert (back.batch_size, back["inner"].batch_size) == ((count,), (count, 2))
        assert back["reward"].tolist() == list(range(count))
        assert back["text"] == [[f"turn {row}"] for row in range(count)]


def test_a_tensordicts_empty_piece_has_empty_columns(mesh):
    assert mesh.all(Runner.apply)(rows(episodes(1)), lambda piece: len(piece["text"])).result() == [
        1,
        0,
        0,
        0,
    ]


def test_a_tensordict_joins_when_the_first_rank_drops_all_its_rows(mesh):
    joined = mesh[:2].map(Runner.apply)(episodes(4), lambda piece: piece[: 2 * context().rank]).result()
    assert joined[0]["text"] == ["turn 2"]


@pytest.mark.parametrize("shared", [0.7, "name", [1, 2, 3, 4], {"a": [1]}, None])
def test_a_tensordicts_shared_entries_go_to_every_rank(mesh, shared):
    batch = episodes(4).set_non_tensor("shared", shared)
    assert mesh[:2].all(Runner.apply)(rows(batch), lambda piece: piece["shared"]).result() == [shared] * 2
    assert mesh[:2].map(Runner.echo)(batch).result()["shared"] == PerRank([shared] * 2)


def test_a_tensordict_may_be_lazy_locked_or_hold_jagged_tensors(mesh):
    tokens = jagged([3, 1, 2])
    for back in round_trips(mesh, TensorDict({"tokens": tokens}, [3]).lock_(), 3):
        assert as_lists(back["tokens"]) == as_lists(tokens)
    for back in round_trips(mesh, lazy_stack(list(episodes(3).unbind(0))), 3):
        assert back["reward"].tolist() == [0, 1, 2]


def test_a_lazy_stack_does_not_lose_the_keys_of_some_rows(mesh):
    stack = lazy_stack([TensorDict(a=GRID), TensorDict(a=GRID, b=GRID)])
    with pytest.raises(TypeError, match="differ in their keys"):
        mesh.map(Runner.echo)(stack)


def test_a_tensordict_may_hold_a_marked_list(mesh):
    batch = episodes(2).set_non_tensor("stop", whole(["a", "b"]))
    assert mesh[:2].all(Runner.apply)(rows(batch), lambda piece: piece["stop"]).result() == [["a", "b"]] * 2


def test_non_tensor_entries_outside_a_tensordict(mesh):
    joined = mesh.map(Runner.echo)((NonTensorStack("a", "b", "c"), NonTensorData("shared"))).result()
    assert joined[0].tolist() == ["a", "b", "c"]
    assert [entry.data for entry in joined[1]] == ["shared"] * 4


def test_a_tensordict_keeps_its_axis_names(mesh):
    for back in round_trips(mesh, TensorDict({"x": GRID}, [5, 6], names=["row", "time"]), 5):
        assert back.names == ["row", "time"]


def test_a_tensorclass_keeps_its_class(mesh):
    steps = Step(reward=torch.arange(3), task="sums", batch_size=[3])
    assert mesh.all(Runner.apply)(rows(steps), lambda piece: piece.task).result() == ["sums"] * 4
    for back in round_trips(mesh, steps, 3):
        assert type(back) is Step
        assert (back.reward.tolist(), back.advantage) == ([0, 1, 2], None)
