"""Pushes on one host. Sources are still being written, and targets poisoned, on side streams."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from gpu_actors import IS_REAL, PATIENCE, Worker, ipc_use, run
from gpu_weights import Channel
from sharded_model import Side, allocate, one_at_a_time, shards, spoil, train, verify
from transport_suite import MIXED, Ends, Transport, TransportSuite, on, ranks_of

import shoal
from shoal import weights
from shoal.weights._transport import cuda_ipc
from shoal.weights._transport.staging import Staging

UNUSUAL = {"embed": torch.float8_e4m3fn, "proj": torch.uint16, "norm": torch.bool, "scale": torch.int64}
LAYOUTS = {
    "alike": (Side(dtype=torch.bfloat16), Side(dtype=torch.bfloat16)),
    "mixed targets": (Side(), MIXED),
    "mixed sources": (Side(dtype=torch.bfloat16, dtypes={"proj": torch.half, "norm": torch.float32}), Side()),
    "unusual dtypes": (Side(dtypes=UNUSUAL), Side(dtypes=UNUSUAL)),
    "rows to columns": (Side(axis=0), Side(dtype=torch.bfloat16, axis=1, is_transposed=True)),
    "columns to replicas": (Side(axis=1, is_transposed=True), Side(dtype=torch.half)),
}

each_layout = pytest.mark.parametrize(("given", "taken"), LAYOUTS.values(), ids=LAYOUTS)


def route_of(source, target):
    """Since they were last reset."""
    return route_between(ranks_of(source), ranks_of(target))


def route_between(senders, receivers):
    opened, notices = zip(*on(senders + receivers, Worker.route), strict=True)
    has_read = [bool(count) for count in opened[len(senders) :]]
    if all(has_read) and not any(notices):
        return "ipc"
    return "staged" if any(notices) and not any(has_read) else f"{opened} opened, and {notices}"


class Ipc(Transport):
    sends_deltas = False

    def after_push(self, ends):
        is_lazy = not on(ends.senders, lambda actor, gives: isinstance(gives(actor), dict), ends.gives)[0]
        is_direct = not is_lazy and ends.loads_to != "cpu"
        assert route_between(ends.senders, ends.receivers) == ("ipc" if is_direct else "staged")


class Staged(Transport):
    def before_push(self, ends):
        on(ends.senders, Worker.forbid_ipc)

    def after_push(self, ends):
        assert route_between(ends.senders, ends.receivers) == "staged"


class TestOneHost(TransportSuite):
    @pytest.fixture(params=[Ipc, Staged], ids=["ipc", "staged"])
    def transport(self, request, meshes):
        return request.param(ranks_of(*meshes), "cuda")

    def test_a_loader_may_be_on_the_host(self, connect):
        ends = connect(Side(axis=0), Side(), loads_to="cpu")
        for version in range(3):
            ends.step(version)


@each_layout
@pytest.mark.parametrize("uses_ipc", [True, False], ids=["ipc", "staged"])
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


@pytest.mark.parametrize(("gives", "route"), [(shards, "ipc"), (one_at_a_time, "staged")])
def test_a_channel_sends_deltas_only_of_what_it_stages(meshes, gives, route):
    (source, target), (given, taken) = meshes, LAYOUTS["rows to columns"]
    with closing(Channel(source, given, target, taken, gives=gives, delta=True)) as channel:
        dense, later = (channel.step(version, every=50, spoils=False) for version in range(2))
    assert (route_of(source, target), later < dense / 10) == (route, route == "staged")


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


@pytest.mark.parametrize("transport", ["cuda_ipc", "shared_memory"])
def test_a_transport_may_be_forced(meshes, transport):
    (source, target), (given, taken) = meshes, LAYOUTS["rows to columns"]
    with closing(Channel(source, given, target, taken, transport=transport)) as channel:
        channel.step(0)
    assert channel.report.transports.keys() == {transport}
    assert channel.report.transports[transport].startswith("it was asked for")
    assert [bool(opened) for opened, _ in ipc_use(target)] == [transport == "cuda_ipc"] * 2


@pytest.mark.parametrize(
    ("given", "taken", "gives", "cause"),
    [
        ("cuda", "cuda", shards, "SHOAL_GPU_IPC is 0"),
        ("cuda", "cpu", shards, "a target is on no GPU"),
        ("cpu", "cuda", shards, "source is on no GPU"),
        ("cuda", "cuda", one_at_a_time, "a generator gives them"),
    ],
)
def test_forced_ipc_that_cannot_be_had_fails_before_any_write(meshes, given, taken, gives, cause):
    source, target = meshes
    if cause.startswith("SHOAL"):
        source[1].all(Worker.forbid_ipc)()
    given, taken = Side(given, axis=0), Side(taken)
    with closing(Channel(source, given, target, taken, gives=gives, transport="cuda_ipc")) as channel:
        run(target, train, 0)
        run(source, train, 1)
        with pytest.raises(shoal.Error, match=f'transport="cuda_ipc" cannot be used: .*{cause}'):
            channel.push()
    run(target, verify, taken, 0)


def test_the_report_says_why_ipc_was_or_was_not_used(meshes):
    (source, target), (given, taken) = meshes, LAYOUTS["rows to columns"]
    with closing(Channel(source, given, target, taken)) as channel:
        channel.step(0)
        assert channel.report.transports == {"cuda_ipc": "the tensors are on GPUs of one host"}
        source.all(Worker.forbid_ipc)()
        channel.step(1)
    assert channel.report.transports.keys() == {"shared_memory"}
    assert channel.report.transports["shared_memory"].endswith("host memory, since SHOAL_GPU_IPC is 0")


class Apart(Transport):
    """The last rank is on another host, reached over loopback."""

    def placed(self, descriptions):
        *near, last = descriptions
        return [*near, replace(last, site=last.site._replace(host="another"))]


def test_a_remote_rank_leaves_local_pairs_on_ipc(meshes):
    def push(actor):
        report = actor.end.send() if isinstance(actor.end, weights.Sender) else actor.end.receive()
        return sorted(report.transports)

    with closing(Ends(Apart(ranks_of(*meshes), "cuda"), *LAYOUTS["rows to columns"])) as ends:
        for version in range(3):
            ends.step(version)
        used = on(ends.transport.ranks, push)
    assert used == [["cuda_ipc", "tcp"], ["cuda_ipc", "tcp"], ["cuda_ipc"], ["tcp"]]


@pytest.mark.parametrize("uses_ipc", [True, False], ids=["ipc", "staged"])
def test_a_snapshot_frees_the_source_to_go_on(meshes, uses_ipc):
    (source, target), (given, taken) = meshes, LAYOUTS["rows to columns"]
    if not uses_ipc:
        source.all(Worker.forbid_ipc)()
    run(source, allocate, given)
    run(target, allocate, taken)
    with closing(weights.connect(source, shards, target, shards, snapshot=True)) as channel:
        for version in range(3):
            run(source, train, version)
            pushed = channel.push()
            run(source, spoil)
            assert list(pushed.result(PATIENCE).transports) == ["cuda_ipc" if uses_ipc else "shared_memory"]
            run(target, verify, given, version)
    assert run(source, lambda actor: actor.exported <= len(actor.shards)) == [True] * 2


def test_verify_finds_one_wrong_element(meshes):
    def nudge(actor):
        actor.shards["proj"].tensor[5, 7] += 1

    (source, target), (given, taken) = meshes, LAYOUTS["rows to columns"]
    with closing(Channel(source, given, target, taken)) as channel:
        channel.step(0)
        channel.verify()
        run(target[1], nudge)
        with pytest.raises(shoal.Error, match="'proj'"):
            channel.verify()


@pytest.mark.parametrize(
    ("transport", "copier", "method"),
    [("cuda_ipc", cuda_ipc._Copies, "run"), ("shared_memory", Staging, "copy")],
)
def test_a_lost_copy_fails_the_push(spawn, transport, copier, method):
    source, target = spawn(), spawn()
    with closing(Channel(source, Side(), target, MIXED, transport=transport)) as channel:
        channel.step(0)
        run(target, lambda actor: setattr(copier, method, lambda *arguments: None))
        run(source, train, 1)
        with pytest.raises(shoal.Error, match=f"is not what .* sent by {transport}"):
            channel.push()


def test_either_side_may_be_killed_and_restarted(spawn):
    class Restartable(Worker):
        def __init__(self, side):
            super().__init__()
            allocate(self, side)

    def kill_and_restart(mesh):
        os.kill(mesh.status()[0].pid, signal.SIGKILL)
        with pytest.raises(shoal.WorkerDied):
            ipc_use(mesh)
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
