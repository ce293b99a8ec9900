"""Pushes of GPU tensors over process groups. On the stand-in, gloo takes NCCL's place."""

import os
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from gpu_actors import IS_REAL, Worker, run
from gpu_weights import Channel
from sharded_model import Side, allocate, shards
from tensor_values import check, values
from transport_suite import COLUMNS, ROWS, Ends, GivenGroup, Transport, TransportSuite, on, ranks_of

import shoal
from shoal import weights
from shoal.weights._transport import group_backend, process_group

NCCL = "nccl" if IS_REAL else "gloo"


def set_apart(ranks):
    """NCCL lets workers share a GPU if it takes them for different hosts. It reads this once."""
    for rank in ranks:
        on([rank], lambda actor: os.environ.setdefault("NCCL_HOSTID", f"shoal-test-{os.getpid()}"))
    return ranks


def nccl_group(pair, timeout):
    """Of two workers."""

    def add_up(actor, group):
        own = torch.full([3], group.get().rank() + 1.0, device="cuda")
        dist.all_reduce(own, group=group.get())
        return own.tolist()

    set_apart(ranks_of(*pair))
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
        return Transport(ranks_of(*meshes), "cuda", forced="gloo")


class TestOwnNcclGroup(TransportSuite):
    __test__ = IS_REAL  # without NCCL, this would be TestGloo again

    @pytest.fixture
    def transport(self, meshes):
        return Transport(set_apart(ranks_of(*meshes)), "cuda", forced="nccl")


class TestGivenNcclGroup(TransportSuite):
    # These need four ranks.
    test_replicas_are_compared_at_every_push = None
    test_a_push_goes_round_a_receiver_that_fails_part_way = None

    @pytest.fixture
    def transport(self, meshes):
        pair = [mesh[0] for mesh in meshes]
        with closing(GivenGroup(ranks_of(*pair), "cuda", lambda: nccl_group(pair, timeout=60))) as transport:
            yield transport


def test_nccl_is_chosen_between_hosts_beside_ipc_within_them(meshes):
    class Colocated(Transport):
        def placed(self, descriptions):
            return [
                replace(end, site=end.site._replace(host=host))
                for end, host in zip(descriptions, "abab", strict=True)
            ]

    ranks = set_apart(ranks_of(*meshes))
    on(ranks, lambda actor: os.environ.update(SHOAL_ADDRESS="127.0.0.1"))
    with closing(Ends(Colocated(ranks, "cuda"), ROWS, COLUMNS)) as ends:
        for version in 1, 2:
            ends.step(version)
        used = on(ends.receivers, lambda actor: set(actor.end._mover.transports()))
    assert all(names >= {"cuda_ipc", "nccl" if IS_REAL else "tcp"} for names in used), used


def test_weights_may_leave_the_gpu_after_their_group_has_formed(meshes):
    source, target = (mesh[0] for mesh in meshes)
    set_apart(ranks_of(source, target))
    with closing(Channel(source, Side(), target, Side(), transport=NCCL)) as channel:
        channel.step(0)
        for version, mesh in enumerate([source, target], 1):
            run(mesh, allocate, Side(device="cpu"))
            channel.step(version)
        assert channel.report.transports.keys() == {NCCL}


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
        own = torch.ones(3, device=process_group.device_for(group_backend.backend_of(group)[0], None))
        group_backend.wait(group, [group.allreduce([own])], is_own=False)
        dist.destroy_process_group()
        return own.device.type, own.tolist()

    assert run(spawn(), add_up) == [("cuda" if IS_REAL else "cpu", [1.0] * 3)]
