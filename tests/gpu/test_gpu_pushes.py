"""Pushes on one host. Sources are still being written, and targets poisoned, on side streams."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from gpu_actors import IS_REAL, PATIENCE, Worker, routes, run
from gpu_weights import BareEnds, Channel, Side, allocate, one_at_a_time, shards, train, verify

import shoal
from shoal import weights

UNUSUAL = {"embed": torch.float8_e4m3fn, "proj": torch.uint16, "norm": torch.bool, "scale": torch.int64}
LAYOUTS = {
    "alike": (Side(dtype=torch.bfloat16), Side(dtype=torch.bfloat16)),
    "mixed targets": (Side(), Side(dtype=torch.bfloat16, dtypes={"norm": torch.float32, "proj": torch.half})),
    "mixed sources": (Side(dtype=torch.bfloat16, dtypes={"proj": torch.half, "norm": torch.float32}), Side()),
    "unusual dtypes": (Side(dtypes=UNUSUAL), Side(dtypes=UNUSUAL)),
    "rows to columns": (Side(axis=0), Side(dtype=torch.bfloat16, axis=1, is_transposed=True)),
    "columns to replicas": (Side(axis=1, is_transposed=True), Side(dtype=torch.half)),
}

each_layout = pytest.mark.parametrize(("given", "taken"), LAYOUTS.values(), ids=LAYOUTS)
both_routes = pytest.mark.parametrize("uses_ipc", [True, False], ids=["ipc", "staged"])


def route_of(source, target):
    """Since they were last reset."""
    opened, notices = zip(*routes(source), *routes(target), strict=True)
    has_read = [bool(count) for count in opened[len(source) :]]
    if all(has_read) and not any(notices):
        return "ipc"
    return "staged" if any(notices) and not any(has_read) else f"{opened} opened, and {notices}"


@each_layout
@both_routes
def test_between_gpus(meshes, given, taken, uses_ipc):
    source, target = meshes
    if not uses_ipc:
        source.all(Worker.forbid_ipc)()
    with closing(Channel(source, given, target, taken)) as channel:
        for version in range(3):  # handles are kept only from the second on
            channel.step(version)
    assert route_of(source, target) == ("ipc" if uses_ipc else "staged")


@each_layout
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids=" to ".join)
def test_between_a_gpu_and_the_host(meshes, given, taken, devices):
    source, target = meshes
    given, taken = replace(given, device=devices[0]), replace(taken, device=devices[1])
    with closing(Channel(source, given, target, taken)) as channel:
        for version in range(2):
            channel.step(version)
    assert route_of(source, target) == "staged"


def test_each_side_may_keep_some_tensors_on_the_host(meshes):
    source, target = meshes
    given = Side(devices={"scale": "cpu", "norm": "cpu"})
    taken = Side(dtype=torch.bfloat16, devices={"scale": "cpu", "proj": "cpu"})
    with closing(Channel(source, given, target, taken)) as channel:
        for version in range(3):
            channel.step(version)


@pytest.mark.parametrize("layout", ["mixed targets", "rows to columns"])
def test_a_generator_may_reuse_its_buffer(meshes, layout):
    (source, target), (given, taken) = meshes, LAYOUTS[layout]
    with closing(Channel(source, given, target, taken, gives=one_at_a_time)) as channel:
        for version in range(2):
            channel.step(version)
    assert route_of(source, target) == "staged"


@both_routes
def test_deltas(meshes, uses_ipc):
    def nudge(actor):
        actor.shards["embed"].tensor[5, 7] += 1

    (source, target), (given, taken) = meshes, LAYOUTS["rows to columns"]
    if not uses_ipc:
        source.all(Worker.forbid_ipc)()
    with closing(Channel(source, given, target, taken, delta=True)) as channel:
        moved = [channel.step(version, every=50, spoils=False) for version in range(3)]
        run(target, nudge)
        moved.append(channel.step(3, every=50, spoils=False))
    is_sparse = [size < moved[0] / 10 for size in moved]
    assert is_sparse == [False, not uses_ipc, not uses_ipc, False]


@both_routes
@pytest.mark.parametrize("loads_to", [None, "cuda", "cpu"])
def test_bare_ends(meshes, loads_to, uses_ipc):
    source, target = meshes
    if not uses_ipc:
        source.all(Worker.forbid_ipc)()
    taken = Side(loads_to) if loads_to else LAYOUTS["rows to columns"][1]
    with closing(BareEnds(source, Side(axis=0), target, taken, loads_to=loads_to)) as ends:
        for version in range(3):
            ends.step(version, spoils=not loads_to)
    assert route_of(source, target) == ("ipc" if uses_ipc and loads_to != "cpu" else "staged")


def test_handles_are_kept_until_the_source_reallocates_and_hold_nothing_back(meshes):
    def free(actor):
        before = torch.cuda.memory_allocated()
        size = actor.shards["embed"].tensor.nbytes
        actor.copy_slowly([], [])
        actor.shards = {}
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() <= before - size

    (source, target), (given, taken) = meshes, LAYOUTS["mixed targets"]
    with closing(Channel(source, given, target, taken)) as channel:
        for version in range(0, 8, 4):
            for more in range(3):
                channel.step(version + more)
            opened = routes(target)
            channel.step(version + 3)
            assert routes(target) == opened
            run(source, free)
            run(source, allocate, given)
    assert route_of(source, target) == "ipc"


def test_replicas_that_differ_and_targets_that_give_copies_are_refused(meshes):
    source, target = meshes
    with closing(Channel(source, Side(is_transposed=True), target, Side())) as channel:
        channel.step(0)
        run(source[1], train, 1)
        with pytest.raises(shoal.Error, match="only_from"):
            channel.push()
        run(target, verify, Side(), 0)
    with pytest.raises(shoal.Error, match="new copy of 'norm'"):
        weights.connect(source, shards, target, lambda actor: {"norm": actor.shards["norm"].tensor.half()})


def test_a_worker_may_be_both_source_and_target(spawn):
    source = spawn()
    with closing(Channel(source, Side(), spawn(inside=source), Side(dtype=torch.bfloat16))) as channel:
        for version in range(2):
            channel.step(version)


def test_memory_from_expandable_segments(meshes, spawn):
    source = spawn(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    with closing(Channel(source, Side(), meshes[1], Side(dtype=torch.bfloat16))) as channel:
        for version in range(2):
            channel.step(version)


def test_either_side_may_be_killed_and_restarted(spawn):
    class Restartable(Worker):
        def __init__(self, side):
            super().__init__()
            allocate(self, side)

    def kill_and_restart(mesh):
        os.kill(mesh.status()[0].pid, signal.SIGKILL)
        with pytest.raises(shoal.WorkerDied):
            routes(mesh)
        mesh.restart(only_dead=True)
        mesh.ready()

    given, taken = LAYOUTS["mixed targets"]
    source = spawn(actor=Restartable, arguments=[given])
    target = spawn(2, actor=Restartable, arguments=[taken])
    with closing(Channel(source, given, target, taken)) as channel:
        for version in range(3):
            channel.step(version)
        run(source, train, "not pushed")
        kill_and_restart(target)  # which copies its peer
        run(target, verify, given, 2)
        channel.step(3)
        kill_and_restart(source)  # while the target has its handles open
        channel.step(4)
    assert route_of(source, target) == "ipc"


def test_a_tensor_of_more_elements_than_32_bits_count(spawn):
    def pattern(version, dtype):
        """Whole numbers below 256, which bfloat16 holds exactly."""
        rows, columns = (torch.arange(size, device="cuda").remainder(113).to(dtype) for size in shape)
        return (rows + version)[:, None] + columns

    def hold(actor, version, dtype):
        actor.large = pattern(version, dtype)

    shape = (2**16 + 1, 2**15) if IS_REAL else (2**8 + 1, 2**7)
    source, target = spawn(), spawn()
    if IS_REAL and run(source, lambda actor: torch.cuda.mem_get_info()[0]) < [24e9]:
        pytest.skip("needs 24 GB of free GPU memory")
    run(source, hold, 1, torch.float32)
    run(target, hold, 2, torch.bfloat16)
    large = lambda actor: {"w": actor.large}  # noqa: E731
    with closing(weights.connect(source, large, target, large)) as channel:
        channel.push().result(PATIENCE)
    assert run(target, lambda actor: torch.equal(actor.large, pattern(1, torch.bfloat16))) == [True]
    assert route_of(source, target) == "ipc"
