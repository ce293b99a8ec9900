"""Pushes of GPU tensors over process groups. On the stand-in, gloo takes NCCL's place."""

import os
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from gpu_actors import IS_REAL, Worker, run
from gpu_weights import BareEnds, Side, one_at_a_time, shards
from tensor_values import check, values

import shoal
from shoal import weights
from shoal.weights._transport import group_backend

NCCL = "nccl" if IS_REAL else "gloo"
NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # if the watchdog is to end a process, it does so at once
}
GIVEN, TAKEN = (
    Side(axis=0),
    Side(dtype=torch.bfloat16, axis=1, is_transposed=True, dtypes={"norm": torch.half}),
)


def every_kind_of_push(source, target, group):
    with closing(BareEnds(source, GIVEN, target, TAKEN, group=group)) as ends:
        for version in range(2):
            ends.step(version)
    with closing(BareEnds(source, GIVEN, target, TAKEN, group=group, delta=True)) as ends:
        dense, *sparse = (ends.step(version, every=50, spoils=False) for version in range(3))
        assert max(sparse) < dense / 10
        ends.step(3, every=50, spoils=False)
    with closing(BareEnds(source, GIVEN, target, TAKEN, group=group, gives=one_at_a_time)) as ends:
        ends.step(4)
    with closing(BareEnds(source, GIVEN, target, Side(), group=group, loads_to="cuda")) as ends:
        ends.step(5, spoils=False)


def test_gloo_carries_gpu_tensors(meshes):
    with closing(shoal.torch_group(meshes)) as group:
        every_kind_of_push(*meshes, group)


@pytest.fixture
def nccl_pair(spawn):
    """Gives two workers and their group. NCCL lets them share a GPU if it takes them for two hosts."""

    def choose_gpu(actor, rank):
        if torch.cuda.device_count() > 1:
            torch.cuda.set_device(rank)
        else:
            os.environ["NCCL_HOSTID"] = f"shoal-test-{rank}"

    def add_up(actor, group):
        own = torch.full([3], group.get().rank() + 1.0, device="cuda")
        dist.all_reduce(own, group=group.get())
        return own.tolist()

    def nccl_pair(timeout):
        pair = [spawn(env=NCCL_SETTINGS) for _ in range(2)]
        for rank, mesh in enumerate(pair):
            run(mesh, choose_gpu, rank)
        group = shoal.torch_group(pair, NCCL, timeout=timeout)
        other = pair[1].all(Worker.run)(add_up, group)
        try:
            assert run(pair[0], add_up, group) == other.result() == [[3.0] * 3]
        except RuntimeError as error:
            if "Duplicate GPU" not in str(error):
                raise
            other.cancel()
            pytest.skip("this NCCL cannot be made to put two ranks on one GPU")
        return *pair, group

    return nccl_pair


def test_nccl_carries_gpu_tensors(nccl_pair):
    source, target, group = nccl_pair(timeout=60)
    with closing(group):
        every_kind_of_push(source, target, group)


def test_a_receiver_outlives_a_sender_that_fails_over_nccl(nccl_pair):
    def failing(actor):
        for count, pair in enumerate(shards(actor).items()):
            if count == 2 and getattr(actor, "fails", False):
                raise OSError("out of luck")
            yield pair

    def is_torn_but_alive(actor):
        time.sleep(timeout * 0.2 + 2 * IS_REAL)  # past the watchdog's limit
        check(values([8]).to("cuda") * 2, values([8]) * 2)
        return not actor.end.complete

    timeout = 15 if IS_REAL else 1
    source, target, group = nccl_pair(timeout)
    ends = BareEnds(source, GIVEN, target, TAKEN, group=group, gives=failing)
    ends.step(0)
    run(source, setattr, "fails", True)
    sent = source.all(Worker.run)(lambda actor: actor.end.send())
    with pytest.raises(weights.Incomplete):
        run(target, lambda actor: actor.end.receive())
    with pytest.raises(OSError, match="out of luck"):
        sent.result()
    assert run(target, is_torn_but_alive) == [True]


def test_a_group_whose_backend_torch_chose(spawn):
    def add_up(actor):
        dist.init_process_group(None if IS_REAL else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
        own = torch.ones(3, device=group_backend.device_of(group))
        group_backend.runner_of(group)(lambda: [dist.all_reduce(own, async_op=True)])
        dist.destroy_process_group()
        return own.device.type, own.tolist()

    settings = NCCL_SETTINGS | {"GLOO_SOCKET_IFNAME": "lo"}
    assert run(spawn(env=settings), add_up) == [("cuda" if IS_REAL else "cpu", [1.0] * 3)]
