import asyncio
import contextlib
import os
import signal
import time

import numpy as np
import pytest
from forking import forked
from pool_weights import Fed, Holder, signal_in_next_transfer
from prelude import error_of, spawn, touch, wait_for
from serving_actors import mark, pids_in, rank, until
from weight_values import POISON

import shoal
from shoal import _core, weights
from shoal._cluster.pools.pushes.push import Push
from shoal._util import timeouts
from shoal._worker import state

MIB = 2**20


@pytest.fixture(scope="module")
def fork_server(cluster):
    """It lasts as long as some mesh that was forked from it."""
    cluster.spawn(Holder, name="idle", **forked("pool_weights"))()


@pytest.fixture
def holders(cluster, fork_server):
    meshes = []

    def holders(shape=1, *arguments):
        meshes.append(cluster.spawn(Holder, shape, **forked("pool_weights"))(*arguments))
        return meshes[-1]

    yield holders
    for mesh in reversed(meshes):
        mesh.stop(wait=False)


@pytest.fixture
def fed(holders):
    def fed(members=2, size=6, sources=1, start=None, **options):
        mesh = holders(members, size, start)
        return Fed(holders(sources, size), mesh.pool("dp" if "dp" in mesh.shape else None), **options)

    return fed


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine makes no member lag."""
    monkeypatch.setattr(timeouts, "PROMPT_MEMBER", 10)


def wait_until_members(run, count, without=()):
    until(
        lambda: (
            not error_of(pids := run.pool.all("run")(lambda _: os.getpid()))
            and len(set(pids.result()) - set(without)) == count
        )
    )


@pytest.mark.parametrize("options", [{}, {"delta": True}, {"transport": "tcp"}], ids=str)
def test_a_push_reaches_every_member_and_waits_for_no_open_call(fed, patient, options):
    run = fed(sources=2, **options)
    assert run.states() == [(0, POISON)] * 2

    async def episode(holder):
        await holder.go_on.wait()
        return holder.state()

    episodes = [run.pool.call("run_async")(episode) for _ in range(4)]
    for version in 1, 2:
        report = run.push(version)
        assert (report.version, report.lagging, report.bytes_moved) == (version, (), 12)
        assert run.states() == [(version, version)] * 2
    run.channel.verify().result()
    run.pool.all("tell")().result()
    assert [episode.result() for episode in episodes] == [(2, 2)] * 4
    assert run.channel.push(version=9).result().version == 9
    with pytest.raises(shoal.Error, match="version 9 cannot follow version 9"):
        run.channel.push(version=9).result()
    run.pool.call("fill")(77).result()
    with pytest.raises(shoal.Error, match=r"do not hold what was pushed.*\n  'w' on holder"):
        run.channel.verify().result()


def test_the_trainer_can_connect_push_and_close(holders):
    trainer, pool = holders(), holders(2).pool()

    async def train(holder):
        channel = await weights.connect_async(trainer, "weights", pool, "weights")
        for version in 1, 2:
            holder.fill(version)
            await channel.push()
        last = channel.push()
        channel.close()
        return channel, (await last).version

    channel, version = trainer.one("run_async")(train).result()
    assert pool.all("state")().result() == [(version, 2)] * 2 == [(3, 2)] * 2
    with pytest.raises(shoal.Error, match="closed"):
        channel.push()


def test_a_member_that_comes_after_the_close_says_what_it_lacks(fed, capfd):
    run = fed(1)
    run.push(1)
    run.channel.close()
    until(lambda: not run.pool.call("run")(lambda _: len(state.on_stopping)).result())
    run.pool.resize(2).result()
    assert run.states() == [(1, 1), (0, POISON)]
    assert "starts with its constructor's weights" in capfd.readouterr().err


def test_weights_that_do_not_fit_are_refused_at_connect(holders):
    trainer, mesh = holders(), holders(1, 7)
    with pytest.raises(shoal.Error, match=r"cannot connect holder to holder-2.*\n  'w' "):
        weights.connect(trainer, "weights", mesh.pool(), "weights")
    with pytest.raises(ValueError, match="that pool's own workers"):
        weights.connect(mesh, "weights", mesh.pool(), "weights")
    assert mesh.pool().call("state")().result() == (0, POISON)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_member_in_a_plain_call_lags_and_then_has_what_was_pushed(fed, tmp_path, snapshot):
    run = fed(snapshot=snapshot)
    key = run.key_of(1)
    slow = run.pool.call("run", key=key)(
        lambda holder: (mark(tmp_path / "in"), wait_for(tmp_path / "go"), holder.state())[2]
    )
    pids_in(tmp_path / "in")
    run.push(1)
    assert 1 in run.push(2).lagging
    run.trainer.all("fill")(3).result()
    assert {run.pool.call("state")().result() for _ in range(5)} == {(2, 2)}
    keyed, everyone = run.pool.call("state", key=key)(), run.pool.all("state")()
    touch(tmp_path / "go")
    assert (slow.result(), keyed.result(), everyone.result()) == ((0, POISON), (2, 2), [(2, 2)] * 2)


def test_an_open_block_keeps_its_version_and_can_still_be_ended(fed):
    run = fed(1)
    run.push(1)
    assert run.states() == [(1, 1)]
    told = run.pool.call("read_until_told")()
    run.pool.call("state")().result()
    assert run.push(2).lagging == (0,)
    everyone = run.pool.all("state")()
    run.pool.all("tell")().result()
    assert (told.result(), everyone.result()) == (((1, 1), (1, 1)), [(2, 2)])

    run.pool.call("run")(lambda holder: holder.go_on.clear()).result()
    cancelled = run.pool.call("read_until_told")()
    run.pool.call("state")().result()
    assert run.push(3).lagging == (0,)
    late = run.pool.call("state", deadline=0.2)()
    time.sleep(0.3)
    assert cancelled.cancel(running=True)
    assert late.result() == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize("reads", [False, True])
def test_pushes_do_not_save_a_call_that_ignores_its_deadline(fed, reads):
    async def stubborn(holder):
        with weights.reading() if reads else contextlib.nullcontext():
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(1000)

    run = fed(1)
    call = run.pool.call("run_async", deadline=0.05)(stubborn)
    while not call.done():
        run.push(1)
        time.sleep(0.05)
    assert isinstance(error_of(call), shoal.WorkerOverran)


@pytest.mark.slow
def test_nor_do_pushes_that_take_longer_than_the_gaps_between_them(fed, patient):
    async def stubborn(holder):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)

    run = fed(1, after=lambda *_: time.sleep(0.3))
    call, give_up = run.pool.call("run_async", deadline=0.05)(stubborn), time.monotonic() + 20
    while not call.done():
        assert time.monotonic() < give_up
        run.push(1)
        time.sleep(0.55)
    assert isinstance(error_of(call), shoal.WorkerOverran)


def test_a_hung_call_can_be_cancelled_after_its_member_was_admitted_again(holders, tmp_path):
    pool = holders().pool()
    hung = pool.call("run")(lambda _: (mark(tmp_path / "in"), wait_for(tmp_path / "never")))
    pids_in(tmp_path / "in")
    behind = pool.call("state")()
    for admission in [_core.Admission.none, _core.Admission.all] * 2:  # as by two pushes in a row
        pool._mesh._runtime.node.admit(pool._number, 0, admission)
    assert hung.cancel(running=True)
    assert behind.result(timeout=10) == (0, POISON)


def test_no_call_starts_on_old_weights_once_a_snapshot_is_reported(fed, monkeypatch):
    def end_and_stall(push, last_word):
        end(push, last_word)
        time.sleep(0.1)  # as when the coordinator's thread loses its core

    run, end = fed(1, snapshot=True), Push._end
    run.push(1)
    assert run.states() == [(1, 1)]
    monkeypatch.setattr(Push, "_end", end_and_stall)
    run.push(2)
    assert run.pool.call("state")().result() == (2, 2)


def test_a_frozen_member_delays_nobody_and_catches_up(fed):
    run = fed()
    frozen = run.pids()[0]
    os.kill(frozen, signal.SIGSTOP)
    try:
        assert 0 in run.push(1).lagging
        began = time.monotonic()
        assert all(0 in run.push(version).lagging for version in range(2, 22))
        assert time.monotonic() - began < 10 * timeouts.PROMPT_MEMBER
        run.trainer.all("fill")(99).result()
        assert run.pool.call("state")().result() == (21, 21)
        everyone = run.pool.all("state")()
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert everyone.result() == [(21, 21)] * 2


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_a_member_that_freezes_in_a_transfer_is_left_behind_and_serves_nothing_torn(fed, patient, transport):
    run = fed(3, 24 * MIB, transport=transport)
    run.push(1)
    key, frozen = run.key_of(1), run.pids()[1]

    async def watch(holder):
        await holder.go_on.wait()
        return holder.state()

    open_call = run.pool.call("run_async", key=key)(watch)
    run.pool.call("run", key=key)(lambda holder: signal_in_next_transfer(holder, signal.SIGSTOP)).result()
    try:
        assert run.push(2).lagging == (1,)
        assert run.push(3).lagging == (1,)
        assert run.pool.call("state")().result() == (3, 3)
        run.pool.all("tell")()
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert open_call.result() == (3, 3)
    assert run.states() == [(3, 3)] * 3


def test_a_member_that_dies_in_a_transfer_fails_no_push_and_its_replacement_copies_a_peer(fed, patient):
    run = fed(2, 24 * MIB)
    run.push(1)
    dead = run.pids()[0]
    run.pool.call("run", key=run.key_of(0))(
        lambda holder: signal_in_next_transfer(holder, signal.SIGKILL)
    ).result()
    assert run.push(2).lagging == (0,)
    run.trainer.all("fill")(3).result()
    wait_until_members(run, 2, without=[dead])
    assert run.states() == [(2, 2)] * 2


def test_a_resize_is_done_when_the_new_members_have_the_weights(fed, tmp_path):
    run = fed({"dp": 1, "tp": 2}, start=lambda: rank() < 2 or wait_for(tmp_path / "go"))
    run.push(1)
    grown = run.pool.resize(3)
    until(lambda: len(run.pool) == 3)
    assert set(run.push(2).lagging) >= {1, 2}
    everyone = run.pool.all("state")()
    run.trainer.stop()
    touch(tmp_path / "go")
    grown.result()
    assert everyone.result() == [(2, 2)] * 3


def test_without_a_peer_the_present_weights_go_to_all_as_a_new_version(fed, patient, monkeypatch):
    run = fed(1)
    run.push(1)
    run.pool.all("fill")(50).result()
    run.trainer.all("fill")(7).result()
    run.pool.resize(2).result()
    assert run.states() == [(2, 7)] * 2


def test_a_restarted_source_feeds_nobody_until_it_pushes(fed, patient, capfd):
    run = fed(1)
    run.push(1)
    run.trainer.restart()
    run.trainer.ready()
    os.kill(run.pids()[0], signal.SIGKILL)
    until(lambda: "serves nothing until the next push" in capfd.readouterr().err)
    one, everyone = run.pool.call("state")(), run.pool.all("state")()
    assert run.push(5).version == 2
    assert (one.result(), everyone.result()) == ((2, 5), [(2, 5)])


@pytest.mark.parametrize("hook", ["before", "after"])
def test_a_member_with_a_slow_hook_serves_between_quick_pushes(fed, hook):
    run = fed(1, **{hook: lambda *_: time.sleep(0.03)})
    run.push(1)
    version = 1
    for _ in range(3):
        call, least = run.pool.call("state")(), version
        while not call.done():
            run.push((version := version + 1) % 200)
        told, held = call.result()
        assert told >= least
        assert held == told % 200


def test_hooks_pair_up_and_may_be_async(fed, patient):
    async def before(holder):
        await asyncio.sleep(0.001)
        holder.log.append("before")

    run = fed(1, before=before, after=lambda holder, version: holder.log.append(version))
    run.push(1)
    run.trainer.all("run")(lambda holder: holder.tensors.update(w=np.zeros(3))).result()
    with pytest.raises(shoal.Error, match="weight 'w' was uint8"):
        run.channel.push().result()
    run.trainer.all("run")(lambda holder: holder.tensors.update(w=np.zeros(6, "uint8"))).result()
    assert run.push(2).version == 2
    assert run.pool.call("run")(lambda holder: holder.log).result() == ["before", 1, "before", 1, "before", 2]


def test_a_hook_that_keeps_raising_costs_its_member_and_in_all_members_the_push(fed, patient):
    def before(holder):
        if holder.log:
            raise OSError("cannot pause")

    run = fed(before=before)
    run.push(1)
    run.pool.all("run")(lambda holder: holder.log.append("broken")).result()
    with pytest.raises(shoal.Error, match=r"(?s)no member could take the push.*OSError: cannot pause"):
        run.push(2)
    assert run.states() == [(1, 1)] * 2
    broken = run.pids()[1]
    run.pool.call("run", key=run.key_of(0))(lambda holder: holder.log.clear()).result()
    assert run.push(3).lagging == (1,)
    wait_until_members(run, 2, without=[broken])
    assert run.states() == [(2, 3)] * 2


def test_replicas_that_differ_fail_the_push_unless_one_counts(holders, patient):
    trainer, pool = holders(2), holders().pool()
    trainer.all("fill")(shoal.each([1, 2]))
    with pytest.raises(shoal.Error, match="only_from"):
        weights.connect(trainer, "weights", pool, "weights").push().result()
    assert pool.call("state")().result() == (0, POISON)
    weights.connect(trainer, "weights", pool, "weights", only_from={"w": 1}).push().result()
    assert pool.call("state")().result() == (1, 2)


def test_the_ranks_of_a_member_land_a_push_before_the_same_block(holders, tmp_path):
    mesh = holders({"dp": 1, "tp": 2})
    run = Fed(holders(), mesh.pool("dp"))

    async def decode(holder):
        """Each block ends in a collective, which keeps the loop from running."""
        while not holder.log or holder.log[-1] < 6:
            async with weights.reading() as version:
                holder.log.append(version)
                touch(tmp_path / f"{len(holder.log)}-{rank()}")
                wait_for(tmp_path / f"{len(holder.log)}-{1 - rank()}")
            await asyncio.sleep(0.001 + 0.004 * rank())

    decoding = run.pool.call("run_async")(decode)
    for version in range(1, 7):
        run.push(version)
        if version < 6:
            assert run.states() == [(version, version)]
    decoding.result()
    first, second = mesh.all("run")(lambda holder: holder.log).result()
    assert first == second


def test_nothing_waits_for_a_push_when_the_run_ends(check):
    def program():
        run = Fed(spawn(1, Holder), spawn(2, Holder).pool())
        run.push(1)
        run.pool.call("read_until_told", key=0)()
        run.pool.call("state", key=0)().result()
        assert run.push(2).lagging

    check(program)
