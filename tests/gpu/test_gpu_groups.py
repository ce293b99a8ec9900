"""Pushes of GPU tensors over process groups. On the stand-in, gloo takes NCCL's place."""

import os
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from gpu_actors import IS_REAL, Worker, run
from sharded_model import shards
from tensor_values import check, values
from transport_suite import COLUMNS, ROWS, Ends, Transport, TransportSuite, ranks_of

import shoal
from shoal import weights
from shoal.weights._transport import group_backend

NCCL = "nccl" if IS_REAL else "gloo"


def nccl_group(pair, timeout):
    """Of two workers. NCCL lets them share a GPU if it takes them for two hosts."""

    def choose_gpu(actor, rank):
        if torch.cuda.device_count() > 1:
            torch.cuda.set_device(rank)
        else:
            os.environ["NCCL_HOSTID"] = f"shoal-test-{rank}"

    def add_up(actor, group):
        own = torch.full([3], group.get().rank() + 1.0, device="cuda")
        dist.all_reduce(own, group=group.get())
        return own.tolist()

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
    return group


class TestGloo(TransportSuite):
    @pytest.fixture
    def transport(self, meshes):
        with closing(shoal.torch_group(meshes)) as group:
            yield Transport(ranks_of(*meshes), "cuda", group.get)


class TestNccl(TransportSuite):
    test_replicas_are_compared_at_every_push = None  # it needs four ranks

    @pytest.fixture
    def transport(self, meshes):
        pair = [mesh[0] for mesh in meshes]
        with closing(nccl_group(pair, timeout=60)) as group:
            yield Transport(ranks_of(*pair), "cuda", group.get)


def test_a_receiver_outlives_a_sender_that_fails_over_nccl(spawn):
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
    source, target = spawn(), spawn()
    group = nccl_group([source, target], timeout)
    ends = Ends(Transport(ranks_of(source, target), "cuda", group.get), ROWS, COLUMNS, gives=failing)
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

    assert run(spawn(), add_up) == [("cuda" if IS_REAL else "cpu", [1.0] * 3)]
