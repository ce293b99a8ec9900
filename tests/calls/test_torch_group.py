"""Process groups across meshes, on one machine. tests/hosts has them across hosts."""

import asyncio
import os
import re
import signal
import time

import psutil
import pytest

import shoal
from shoal._cluster.torch_group import forming, in_worker


class Actor:
    def run(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module")
def trainer(cluster):
    return cluster.spawn(Actor, 2, name="trainer", preload=["torch"])()


@pytest.fixture(scope="module")
def sampler(cluster):
    return cluster.spawn(Actor, 4, name="sampler", preload=["torch"])()


def on(meshes, function, *args):
    calls = [mesh.all("run")(function, *args) for mesh in meshes]
    return [value for call in calls for value in call.result()]


def wait_for(file):
    while not file.exists():
        time.sleep(0.005)


def total(group=None):
    import torch

    value = torch.ones(1)
    torch.distributed.all_reduce(value, group=group and group.get())
    return value.item()


def listening(mesh):
    sockets = [one for worker in mesh.status() for one in psutil.Process(worker.pid).net_connections()]
    return {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}


def test_ranks_follow_the_list_and_default_groups_are_left_alone(trainer, sampler):
    def talk(group):
        import torch
        import torch.distributed as dist

        own = group.get()
        value, words = torch.tensor(own.rank() + 10), [own.rank()]
        dist.broadcast(value, group=own, group_src=0)
        dist.broadcast_object_list(words, group=own, group_src=2)
        dist.barrier(own)
        for by_global_rank in lambda: dist.get_rank(own), lambda: dist.broadcast(value, 0, own):
            with pytest.raises(ValueError, match=r"not part of group|not been initialized"):
                by_global_rank()
        return own.rank(), value.item(), words[0], dist.is_initialized() and dist.get_rank()

    def distributed():
        import torch

        return torch.distributed

    on([trainer], lambda: distributed().init_process_group("gloo"))
    members = [trainer[1], sampler[[3, 0]]]
    group = shoal.torch_group(members)
    assert len(group) == 3
    assert on(members, talk, group) == [(0, 10, 2, 1), (1, 10, 2, False), (2, 10, 2, False)]
    assert on([trainer], total) == [2, 2]
    on([trainer], lambda: distributed().destroy_process_group())
    assert on(members, total, group) == [3] * 3
    for outsider in group.get, lambda: on([trainer[0]], group.get):
        with pytest.raises(shoal.Error, match="not in the torch group"):
            outsider()
    group.close()


def test_weights_can_go_over_it(trainer, sampler):
    def push(group):
        import torch

        own = group.get()
        held = {"w": torch.full([3], own.rank() + 7, dtype=torch.bfloat16)}
        with (shoal.weights.Receiver if own.rank() else shoal.weights.Sender)(held, group=own) as end:
            descriptions = [None] * own.size()
            torch.distributed.all_gather_object(descriptions, end.describe(), group=own)
            end.connect(descriptions)
            end.receive() if own.rank() else end.send()
        return held["w"].tolist()

    members = [trainer[0], sampler[:2]]
    assert on(members, push, shoal.torch_group(members)) == [[7] * 3] * 3


def test_it_listens_on_loopback_alone_until_it_is_closed(trainer, sampler):
    before = listening(trainer)
    group = shoal.torch_group([trainer, sampler[0]])
    assert {address for address, _ in listening(trainer) - before} == {"127.0.0.1"}
    group.close()
    with pytest.raises(shoal.Error, match="closed"):
        on([trainer], total, group)
    while listening(trainer) - before:
        time.sleep(0.01)


def test_a_collective_and_a_recv_may_outlast_the_time_to_join(trainer, sampler):
    def late(group):
        import torch

        own, word = group.get(), torch.zeros(1)
        if own.rank() == 0:
            time.sleep(2.5)
            torch.distributed.send(word, group=own, group_dst=1)
        elif own.rank() == 1:
            torch.distributed.recv(word, group=own, group_src=0)
        return total(group)

    members = [trainer[0], sampler[:2]]
    on(members, int)
    assert on(members, late, shoal.torch_group(members, join_timeout=2)) == [3] * 3


def test_four_of_five_never_join(trainer, sampler, tmp_path):
    on([trainer, sampler], int)
    sampler.all("run")(wait_for, tmp_path / "go")
    try:
        with pytest.raises(shoal.Error, match="4 of 5 members did not join") as caught:
            shoal.torch_group([trainer[0], sampler], join_timeout=2)
        named = re.findall(r"(\S+) on .* was given 127\.0\.0\.1:\d+; it is running run", str(caught.value))
        assert named == [f"sampler[{rank}]" for rank in range(4)]
        assert on([trainer], int) == [0, 0]
    finally:
        (tmp_path / "go").touch()
    assert on([trainer[0], sampler], total, shoal.torch_group([trainer[0], sampler])) == [5] * 5


def test_a_member_that_answers_and_then_stays_away(trainer, sampler, tmp_path, monkeypatch):
    def send(mesh, step, *args, send=forming._send):
        if step is in_worker.join:
            sampler[1].all("run")(wait_for, tmp_path / "go")
        return send(mesh, step, *args)

    on([trainer, sampler], int)
    monkeypatch.setattr(forming, "_send", send)
    try:
        with pytest.raises(shoal.Error, match=r"1 of 3 members did not join.*\n  sampler\[1\] .* was given"):
            shoal.torch_group([trainer[0], sampler[:2]], join_timeout=2)
    finally:
        (tmp_path / "go").touch()
    assert on([trainer, sampler], int) == [0] * 6


def test_a_frozen_member_is_named(trainer, sampler):
    on([trainer, sampler], int)
    frozen = psutil.Process(sampler.status()[2].pid)
    frozen.suspend()
    try:
        while frozen.status() != psutil.STATUS_STOPPED:
            time.sleep(0.005)
        with pytest.raises(shoal.Error, match=r"1 of 2 members did not join.*\n  sampler\[2\]"):
            shoal.torch_group([trainer[0], sampler[2]], join_timeout=2)
    finally:
        frozen.resume()


def test_a_failure_leaves_nothing_in_the_way_of_later_calls(cluster):
    class Looping:
        def __init__(self):
            self.over = asyncio.Event()

        async def loop(self):
            await self.over.wait()

        async def end(self):
            self.over.set()

    mesh = cluster.spawn(Looping)()
    loop = mesh.one(Looping.loop)()
    with pytest.raises(shoal.Error, match=r"looping\[0\]"):
        shoal.torch_group([mesh], join_timeout=0.2)
    mesh.one(Looping.end)()
    loop.result()


def test_a_death_is_not_hidden_and_a_restart_needs_a_new_group(trainer, sampler):
    members = [trainer[0], sampler[2:]]
    old = shoal.torch_group(members)
    os.kill(sampler.status()[3].pid, signal.SIGKILL)
    with pytest.raises(shoal.WorkerDied, match=r"sampler\[3\]"):
        shoal.torch_group(members)
    sampler.restart(only_dead=True)
    with pytest.raises(shoal.Error, match="restarted"):
        on([sampler[3]], total, old)
    old.close()
    assert on(members, total, shoal.torch_group(members)) == [3] * 3


def test_bad_input(cluster, trainer, sampler):
    guest = cluster.spawn(Actor, 2, name="guest", inside=trainer)()
    for meshes, options, kind, text in [
        (trainer, {}, TypeError, "a list of meshes"),
        ([trainer, 0], {}, TypeError, "a list of meshes"),
        ([], {}, ValueError, "at least one"),
        ([trainer, guest[0]], {}, ValueError, "'trainer' and 'guest' share 1"),
        ([trainer], {"backend": "mpi"}, ValueError, "not 'mpi'"),
        ([trainer], {"join_timeout": 0}, ValueError, "positive"),
    ]:
        with pytest.raises(kind, match=text):
            shoal.torch_group(meshes, **options)
    with pytest.raises(shoal.Error, match="only the driver"):
        on([sampler[0]], shoal.torch_group, [trainer])
    guest.stop()
    with pytest.raises(shoal.Error, match="was stopped"):
        shoal.torch_group([guest])
