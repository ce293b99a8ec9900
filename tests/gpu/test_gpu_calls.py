"""GPU tensors in arguments and results."""

import contextlib
import os
import signal
import time
from functools import partial

import pytest
import torch
from gpu_actors import IS_REAL, PATIENCE, Worker, ipc_use, only_on_the_stand_in, run, set_stand_in
from stand_in import StandIn
from tensor_values import check, poison, values

import shoal
from shoal import _core

EXPORTED_FROM = 1 << 20  # bytes

both_ways = pytest.mark.parametrize("size", [4096, 2 * EXPORTED_FROM], ids=["in the message", "exported"])


def make(actor, shape, dtype=torch.float32, version=0):
    return values(shape, dtype, version).to("cuda")


def expect(actor, given, shape, dtype=torch.float32, version=0):
    """And then spoils it, which must reach no other reader."""
    check(given, values(shape, dtype, version))
    given.copy_(poison(shape, dtype))


def send(actor, target, shape, dtype):
    tensor = make(actor, shape, dtype)
    call = target.all(Worker.run)(expect, tensor, shape, dtype)
    tensor.copy_(poison(shape, dtype))
    call.result()


def both_as_argument_and_as_result(source, target, shape, dtype=torch.float32):
    run(source[0], send, target, shape, dtype)
    made = source[0].one(Worker.run)(make, shape, dtype, 1)
    for reader in target, source[0]:
        run(reader, expect, shoal.after(made), shape, dtype, 1)


@pytest.mark.parametrize("uses_ipc", [True, False], ids=["ipc", "staged"])
@pytest.mark.parametrize(
    "size",
    [
        0,
        1,
        _core.INLINE_BYTES // 2,
        _core.INLINE_BYTES + 1,
        EXPORTED_FROM - 1,
        EXPORTED_FROM,
        3 * EXPORTED_FROM + 1,
    ],
)
def test_a_tensor_of_any_size_is_a_value(meshes, size, uses_ipc):
    source, target = meshes
    if not uses_ipc:
        source.all(Worker.forbid_ipc)()
    both_as_argument_and_as_result(source, target, [size], torch.uint8)
    is_large = size >= EXPORTED_FROM
    assert ipc_use(source[0]) == [(0, ["SHOAL_GPU_IPC is 0"] * 2 * (is_large and not uses_ipc))]
    assert ipc_use(target) == [(2 * (is_large and uses_ipc), [])] * 2


@both_ways
@pytest.mark.parametrize(
    "name", ["float64", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int64", "uint16", "bool"]
)
def test_dtypes(meshes, name, size):
    dtype = getattr(torch, name)
    both_as_argument_and_as_result(*meshes, [4, size // 4 // dtype.itemsize], dtype)


VIEWS = {
    "transposed": lambda whole: whole.T,
    "stepped": lambda whole: whole[::2, 1::2],
    "offset": lambda whole: whole[3:],
    "expanded": lambda whole: whole[1].expand(8, -1),
    "scalar": lambda whole: whole[2, 3],
    "conjugate": lambda whole: whole.view(torch.complex64).conj(),
    "with gradient": lambda whole: whole.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
    "from inference": torch.inference_mode()(lambda whole: whole * 2),
}


@both_ways
@pytest.mark.parametrize("view", VIEWS)
def test_views_and_kinds(meshes, view, size):
    def expect_view(actor, given):
        expected = VIEWS[view](values(shape, torch.float32, 0))
        check(given, expected.detach())
        assert (type(given), given.requires_grad) == (type(expected), expected.requires_grad)

    source, target = meshes
    shape = 8, size // 8
    made = source[0].one(Worker.run)(lambda actor: VIEWS[view](make(actor, shape)))
    run(target, expect_view, shoal.after(made))


@both_ways
@pytest.mark.parametrize("rows", [1, 7])
def test_rows_are_split_joined_and_passed_on(meshes, size, rows):
    def doubled(actor, batch):
        return {"x": batch["x"] * 2, "row": batch["row"]}

    def expect_own(actor, batch):
        check(batch["x"], 2 * values(shape, torch.float32, 0)[batch["row"]])
        return batch["row"]

    def drive(actor):
        mapped = target.map(Worker.on_rows)({"x": make(actor, shape), "row": list(range(rows))}, doubled)
        check(mapped.result()["x"], 2 * values(shape, torch.float32, 0))
        return target[::-1].map(Worker.on_rows)(shoal.after(mapped), expect_own).result()

    source, target = meshes
    shape = rows, size // 4
    assert run(source[0], drive) == [list(range(rows))]


@both_ways
def test_jagged_rows(meshes, size):
    def drive(actor):
        rows = [values([length, size // 8], torch.float32, length) for length in (3, 1, 4, 2, 5)]
        jagged = torch.nested.nested_tensor(rows, layout=torch.jagged, device="cuda")
        doubled = target.map(Worker.on_rows)(jagged, lambda actor, own: own * 2).result()
        for row, expected in zip(doubled.unbind(), rows, strict=True):
            check(row, expected * 2)

    source, target = meshes
    run(source[0], drive)


@both_ways
def test_a_stream_may_reuse_its_buffer(meshes, size):
    def refilled(actor):
        buffer = make(actor, [size // 4])
        for version in range(20):
            yield buffer.copy_(values([size // 4], torch.float32, version))

    def read(actor):
        items = list(source[0].stream(Worker.generate)(refilled))
        for version, item in enumerate(items):
            expect(actor, item, [size // 4], torch.float32, version)
        return len(items)

    source, target = meshes
    assert run(target[0], read) == [20]


@both_ways
def test_side_streams_are_waited_for(meshes, size):
    def unfinished(actor, version):
        tensor = poison(shape).to("cuda")
        actor.copy_slowly([tensor], [make(actor, shape, torch.float32, version)])
        return tensor

    def drive(actor):
        run(target, expect, unfinished(actor, 1), shape, torch.float32, 1)
        # Each rank gets rows that do not lie together, so they are joined on the GPU.
        dealt = shoal.rows(unfinished(actor, 2), cost=[4, 3, 1, 2])
        check(
            target.map(Worker.on_rows)(dealt, lambda actor, rows: rows).result(),
            values(shape, torch.float32, 2),
        )

    source, target = meshes
    shape = 4, size // 4
    run(source[0], drive)
    for method in Worker.run, Worker.run_async:
        run(target, expect, shoal.after(source[0].one(method)(unfinished, 3)), shape, torch.float32, 3)


def test_snapshots_are_freed_with_their_messages(meshes):
    def allocated(actor):
        return torch.cuda.memory_allocated()

    def wait_until_at_most(actor, most):
        while allocated(actor) > most:
            time.sleep(0.01)

    source, target = meshes
    shape, (before,) = [4 * EXPORTED_FROM], run(source[0], allocated)
    futures = [source[0].one(Worker.run)(make, shape, torch.uint8, version) for version in range(8)]
    run(source[0], lambda actor: torch.cuda.empty_cache())
    for version in range(8):
        run(target, expect, shoal.after(futures[version]), shape, torch.uint8, version)
    assert run(source[0], allocated)[0] >= 8 * shape[0]
    futures.clear()
    run(source[0], wait_until_at_most, before)


def test_a_fast_sender_does_not_pile_snapshots_up(meshes):
    def most_held(actor):
        tensor, held = make(actor, [EXPORTED_FROM], torch.uint8), []
        before = torch.cuda.memory_allocated()
        for _ in range(30):
            run(target[0], lambda actor, given: None, tensor)
            held.append(torch.cuda.memory_allocated() - before)
        return max(held) / EXPORTED_FROM

    source, target = meshes
    assert run(source[0], most_held)[0] <= 4


@both_ways
def test_freed_storage_is_refused_and_the_gpu_stays_usable(meshes, size):
    def offloaded(actor):
        tensor = make(actor, [size // 4])
        tensor.untyped_storage().resize_(0)
        return tensor

    source, target = meshes
    with pytest.raises(ValueError, match="storage has been freed"):
        run(source[0], offloaded)
    both_as_argument_and_as_result(source, target, [size // 4])


@both_ways
def test_the_driver_sends_and_receives_them_too(meshes, size):
    _, target = meshes
    with contextlib.nullcontext() if IS_REAL else StandIn().installed():
        for returned in run(target, lambda actor, given: given * 2, make(None, [size // 4])):
            check(returned, values([size // 4], torch.float32, 0) * 2)


@only_on_the_stand_in
def test_a_tensor_of_any_size_arrives_on_its_readers_current_gpu(spawn):
    sender = spawn(arguments=["abcd", 3])
    made = sender.one(Worker.run)(lambda actor: [make(actor, [size]) for size in (1, EXPORTED_FROM)])
    for uuids, current in ("a", 0), ("db", 1):
        reader = spawn(arguments=[uuids, current])
        indices = run(reader, lambda actor, given: [one.device.index for one in given], shoal.after(made))
        assert indices == [[current, current]]


@only_on_the_stand_in
@pytest.mark.parametrize(("has_peer_access", "contexts"), [(True, {1}), (False, {0, 1})])
def test_a_reader_uses_its_senders_gpu_only_for_want_of_peer_access(spawn, has_peer_access, contexts):
    sender, reader = spawn(arguments=["a"]), spawn(arguments=["ab", 1])
    run(reader, partial(set_stand_in, has_peer_access=has_peer_access))
    run(reader, expect, shoal.after(sender.one(Worker.run)(make, [EXPORTED_FROM])), [EXPORTED_FROM])
    assert run(reader, lambda actor: actor.stand_in.contexts) == [contexts]


def test_memory_from_expandable_segments_is_staged(meshes, spawn):
    sender, reader = spawn(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}), meshes[1]
    run(reader, expect, shoal.after(sender.one(Worker.run)(make, [EXPORTED_FROM])), [EXPORTED_FROM])
    ((_, (notice,)),) = ipc_use(sender)
    assert ("pidfd_getfd" in notice, ipc_use(reader)) == (True, [(0, [])] * 2)


def test_a_reader_that_cannot_reach_the_memory_is_told_what_to_do(meshes, spawn):
    blind, sender = spawn(arguments=[""], env={"CUDA_VISIBLE_DEVICES": ""}), spawn()
    made = sender.one(Worker.run)(make, [EXPORTED_FROM])
    with pytest.raises(shoal.Error, match=r"(?s)could not be read.*SHOAL_GPU_IPC=0"):
        run(blind, expect, shoal.after(made), [EXPORTED_FROM])

    os.kill(sender.status()[0].pid, signal.SIGKILL)
    with pytest.raises(shoal.WorkerDied):
        sender.one(Worker.route)().result(PATIENCE)
    with pytest.raises(shoal.Error, match="sender may have ended"):
        run(meshes[1], expect, shoal.after(made), [EXPORTED_FROM])


def test_a_role_is_given_a_gpu_and_shares_it_with_a_preloaded_one(monkeypatch):
    if not IS_REAL:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with shoal.start() as cluster:
        first = cluster.spawn(Worker, gpus=1, preload=None if IS_REAL else ["torch"])()
        second = cluster.spawn(Worker, beside=first, preload=["torch"])()
        both_as_argument_and_as_result(first, second, [EXPORTED_FROM])
        (own,), (shared,) = (run(mesh, lambda actor: shoal.context().gpus) for mesh in (first, second))
        assert (len(own), shared, ipc_use(second)) == (1, own, [(2, [])])
