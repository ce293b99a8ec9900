"""A push's place among calls, and what a failed one leaves behind."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from forking import forked
from prelude import Actor, spawn
from weight_actors import AsyncStore, Pausing, Store
from weight_values import POISON, model, poison, version_of

import shoal
from shoal import weights

FORKED = forked("weight_actors")


@pytest.fixture(scope="module")
def meshes(cluster):
    return [cluster.spawn(Store, size, **FORKED)() for size in (2, 2, 1)]


@pytest.fixture
def source(meshes):
    meshes[0].all(Store.load)(model, 1)
    return meshes[0]


@pytest.fixture
def target(meshes):
    meshes[1].all(Store.load)(model, POISON)
    return meshes[1]


@pytest.fixture
def third(meshes):
    meshes[2].all(Store.load)(model, POISON)
    return meshes[2]


@pytest.fixture
def channel(source, target):
    return connect(source, target)


@pytest.fixture
def gate(tmp_path):
    """Reading blocks until the test writes."""
    os.mkfifo(tmp_path / "gate")
    return tmp_path / "gate"


def connect(source, target):
    return weights.connect(source, Store.weights, target, Store.weights)


def versions(mesh):
    return mesh.all(Store.version)().result()


def test_a_push_keeps_its_place_among_the_pushers_calls(source, target, channel):
    reads, pushes = [], []
    for step in range(1, 51):
        source.all(Store.fill)(step)
        reads.append(target[step % 2].one(Store.version)())
        pushes.append(channel.push())
        source.all(Store.fill)(step + 100)
        reads.append(target.one(Store.version)())
    assert [read.result() for read in reads] == [POISON, *(index // 2 for index in range(2, 101))]
    assert [push.result().version for push in pushes] == list(range(1, 51))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_trainer_step_may_call_the_target_while_a_push_waits_for_it(source, target, channel, gate, rank):
    def step(_, target):
        gate.read_text()
        return target.all(Store.version)().result(), target[0].one(Store.version)().result()

    stepped = source[rank].one(Store.run)(step, target)
    channel.push()
    later = target.all(Store.version)()
    gate.write_text("")
    assert stepped.result() == ([POISON] * 2, POISON)
    assert later.result() == [1] * 2


def test_a_push_waits_for_the_pushers_async_calls_on_both_sides(cluster, third):
    source, target = cluster.spawn(AsyncStore, **FORKED)(), cluster.spawn(AsyncStore, **FORKED)()
    channel = connect(source, target)
    trained = source.one(AsyncStore.run_after_gate)(lambda actor: actor.fill(5))
    sampled = target.one(AsyncStore.run_after_gate)(lambda actor: actor.version())
    channel.push()
    later = target.one(Store.version)()

    def open_gate(_, mesh):
        mesh.one("open_gate")().result()

    third.one(Store.run)(open_gate, source)
    trained.result()
    third.one(Store.run)(open_gate, target)
    assert sampled.result() == POISON
    assert later.result() == 5


def test_a_sampler_may_call_the_source_while_another_process_pushes(
    cluster, source, target, third, channel, gate
):
    def sample(_, source, relay):
        gate.read_text()
        return relay.one(Store.run)(lambda _: source.all(Store.version)().result()).result()

    def push(actor, channel):
        actor.pushed = channel.push()

    sampled = target[1].one(Store.run)(sample, source, cluster.spawn(Store, **FORKED)())
    with gate.open("w"):
        third.one(Store.run)(push, channel).result()
    assert sampled.result() == [1] * 2
    assert third.one(Store.run)(lambda actor: actor.pushed.result().version).result() == 1


def test_no_plain_method_sees_half_a_push_and_steady_traffic_does_not_starve_it(
    cluster, source, target, tmp_path
):
    def watch(_, target, source):
        seen = set()
        while not (tmp_path / "done").exists():
            source[0].one(Store.run)(lambda _: target.one(Store.run)(id).result()).result()
            first, second = target.all(Store.version)().result()
            seen.add(first == second != "torn")
        return seen

    for mesh in source, target:
        mesh.all(Store.load)(model, POISON, "wx", 1 << 18)
    channel = connect(source, target)
    watchers = cluster.spawn(Store, 2, **FORKED)().ready()
    watched = watchers.all(Store.run)(watch, target, source)
    for step in range(60):
        source.all(Store.fill)(step)
        assert channel.push().result().version == step + 1
    (tmp_path / "done").touch()
    assert watched.result() == [{True}, {True}]
    watchers.stop()


def test_an_async_sampler_is_paused_and_resumed_around_each_push(cluster, source, third):
    sampler = cluster.spawn(Pausing, **FORKED)()
    channel = weights.connect(source, "weights", sampler, "weights", before=Pausing.pause, after="resume")
    third.one(Store.run)(lambda actor: setattr(actor, "text", sampler.one(Pausing.generate)())).result()
    channel.push()
    source.all(Store.load)(dict)
    with pytest.raises(shoal.Error, match="now missing"):
        channel.push().result()
    assert third.one(Store.run)(lambda actor: actor.text.result()).result() == [POISON] * 2
    assert sampler.one(Store.run)(lambda actor: actor.log).result() == ["paused", (1, 1), "paused", (1, 1)]


def test_a_worker_pushes(source, target, third, channel):
    def train(_, source, target, channel):
        source.all(Store.fill)(3)
        pushed = channel.push()
        return target.all(Store.version)().result(), pushed.result().version

    channel.push()
    assert versions(target) == [1, 1]
    assert third.one(Store.run)(train, source, target, channel).result() == ([3] * 2, 2)


def test_a_source_pushes_from_its_own_method(source, target, channel):
    def push(actor, channel):
        actor.pushed = channel.push()

    source[0].one(Store.run)(push, channel).result()
    while not source[0].one(Store.run)(lambda actor: actor.pushed.done()).result():
        pass
    assert versions(target) == [1, 1]


def test_a_report_feeds_another_call(target, third, channel):
    assert third.one(Store.run)(lambda _, report: report.version, shoal.after(channel.push())).result() == 1


def test_a_push_that_one_rank_refuses_writes_nothing_anywhere(source, target, tmp_path):
    broken = tmp_path / "broken"

    def flaky(actor):
        if broken.exists() and shoal.context().rank == 1:
            raise MemoryError("no room")
        return actor.tensors

    channel = weights.connect(source, Store.weights, target, flaky)
    broken.touch()
    for _ in range(10):
        with pytest.raises(MemoryError, match="no room"):
            channel.push().result()
    assert versions(target) == [POISON] * 2
    broken.unlink()
    assert channel.push().result().version == 1
    assert versions(target) == [1, 1]


@pytest.mark.parametrize("trouble", ["dies", "raises"])
def test_a_half_written_version_is_never_served_and_the_next_push_is_whole(
    cluster, source, target, third, trouble
):
    def one_by_one(actor):
        yield "w", actor.tensors["w"]
        if actor.tensors["w"][0] == 9:
            raise KeyError("half way") if trouble == "raises" else os.kill(os.getpid(), signal.SIGKILL)
        yield "x", actor.tensors["x"]

    doomed = cluster.spawn(Store, **FORKED)()
    for mesh in doomed, source, target, third:
        mesh.all(Store.load)(model, POISON, "wx")
    channel = weights.connect(doomed, one_by_one, target, Store.weights, delta=True)
    onward = connect(target[1], third)
    doomed.all(Store.fill)(1)
    channel.push()
    doomed.all(Store.fill)(9)
    with pytest.raises(shoal.WorkerDied if trouble == "dies" else KeyError):
        channel.push().result()
    for refused in (target[0].one(Store.version)(), target[1].one(Store.version)(), onward.push()):
        with pytest.raises(weights.Incomplete):
            refused.result()
    assert versions(third) == [POISON]

    source.all(Store.fill)(4)
    connect(source, target).push()
    assert versions(target) == [4] * 2


@pytest.mark.parametrize("delta", [False, True])
def test_a_restarted_sampler_catches_up_before_it_serves(cluster, delta):
    source, pool = (cluster.spawn(AsyncStore, size, **FORKED)() for size in (1, 2))
    channel = weights.connect(source, "weights", pool, "weights", delta=delta)
    for step in (1, 2):
        source.all(Store.fill)(step)
        channel.push()
    pool.ready()[1].restart()
    assert versions(pool) == [2, 2]
    source.all(Store.fill)(3)
    assert channel.push().result().version == 3
    assert versions(pool) == [3, 3]

    with pytest.raises(shoal.WorkerDied):
        source.all(Store.run)(lambda _: os._exit(1)).result()
    pool.restart()
    with pytest.raises(weights.Incomplete, match="restarted"):
        versions(pool)
    source.restart()
    source.all(Store.fill)(4)
    assert channel.push().result().version == 4
    assert versions(pool) == [4, 4]


def test_a_restart_waits_for_every_channels_names_and_follows_the_latest_push(cluster):
    def only(name):
        return lambda actor: {name: actor.tensors[name]}

    class Pair(Store):
        def __init__(self, version):
            self.tensors = model(version, "wx")

        def versions(self):
            return {name: version_of({name: array}) for name, array in self.tensors.items()}

    first, second, third, target = (cluster.spawn(Pair, **FORKED)(version) for version in (1, 2, 3, POISON))
    channels = [weights.connect(mesh, only("w"), target, only("w")) for mesh in (first, second)]
    weights.connect(third, only("x"), target, only("x")).push()
    for channel in reversed(channels):
        channel.push()
    target.ready().restart()
    assert target.one(Pair.versions)().result() == {"w": 1, "x": 3}

    third.stop()
    target.restart()
    with pytest.raises(weights.Incomplete, match="restarted"):
        versions(target)
    weights.connect(second, only("x"), target, only("x")).push()
    assert target.one(Pair.versions)().result() == {"w": 1, "x": 2}


def test_hooks_stay_paired_when_another_channel_mends_a_torn_target(cluster, source):
    def breaking(actor):
        yield "w", actor.tensors["w"]
        if actor.tensors["w"][0] == 9:
            raise KeyError("half way")
        yield "x", actor.tensors["x"]

    target = cluster.spawn(Store, **FORKED)()
    for mesh in source, target:
        mesh.all(Store.load)(model, POISON, "wx")
    hooks = {
        "before": lambda actor: vars(actor).setdefault("log", []).append("before"),
        "after": lambda actor, version: actor.log.append("after"),
    }
    old, new = (
        weights.connect(source[0], getter, target, "weights", **hooks) for getter in (breaking, "weights")
    )
    source.all(Store.fill)(9)
    with pytest.raises(KeyError):
        old.push().result()
    source.all(Store.fill)(1)
    new.push()
    old.push()
    assert target.one(Store.run)(lambda actor: actor.log).result() == ["before", "after"] * 2
    assert versions(target) == [1]


def test_closing_frees_the_workers_memory(source, target):
    def ports(_):
        with open("/proc/self/maps") as maps:
            return maps.read().count("shoal-weights")

    before = [mesh.all(Store.run)(ports).result() for mesh in (source, target)]
    channel = connect(source, target)
    channel.push()
    assert target.all(Store.run)(ports).result() == [count + 4 for count in before[1]]
    channel.close()
    assert [mesh.all(Store.run)(ports).result() for mesh in (source, target)] == before


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: {"w": poison(7), "x": poison(6)}, r"'w' was float64 \[6\].*now float64 \[7\]"),
        (lambda: model(POISON, "v"), "'w' was .* now missing"),
        (lambda: model(POISON, "wx"), "'x' is new, or no longer tied"),
    ],
)
def test_a_target_that_changed_fails_the_push_and_can_be_connected_again(source, target, changed, message):
    target.all(Store.load)(lambda: dict.fromkeys("wx", poison(6)))
    channel = connect(source, target)
    target.all(Store.load)(changed)
    with pytest.raises(shoal.Error, match=message):
        channel.push().result()
    assert versions(target) == [POISON] * 2

    source.all(Store.load)(changed)
    source.all(Store.fill)(2)
    connect(source, target).push()
    assert versions(target) == [2, 2]


def test_a_source_that_changed_leaves_the_target_as_it_was(source, target, channel):
    source.all(Store.load)(model, 1, "w", 7)
    with pytest.raises(shoal.Error, match="'w' was"):
        channel.push().result()
    assert versions(target) == [POISON] * 2


def test_a_source_that_dies_before_it_sends_leaves_the_old_version(cluster, source, target):
    def dying(actor):
        if actor.tensors["w"][0] == 9 and shoal.context().rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return actor.tensors

    doomed = cluster.spawn(Store, 2, **FORKED)()
    for mesh in doomed, source, target:
        mesh.all(Store.load)(model, POISON, "wx")
    channel = weights.connect(doomed, dying, target, Store.weights)
    doomed.all(Store.fill)(9)
    for _ in range(2):
        with pytest.raises(shoal.WorkerDied, match="SIGKILL"):
            channel.push().result()
        assert versions(target) == [POISON] * 2

    source.all(Store.fill)(4)
    connect(source, target).push()
    assert versions(target) == [4] * 2


def test_a_dead_target_fails_the_push_and_the_source_goes_on(cluster, source):
    doomed = cluster.spawn(Store, **FORKED)()
    doomed.all(Store.load)(model, POISON)
    channel = connect(source, doomed)
    died = doomed.all(Store.run)(lambda _: os._exit(3))
    for future in channel.push(), died:
        with pytest.raises(shoal.WorkerDied):
            future.result()
    assert versions(source) == [1, 1]


def test_waiting_on_the_target_behind_ones_own_push_is_an_error(source, target, channel):
    def push_and_wait(_, channel, target):
        channel.push()
        return target.all(Store.version)().result()

    with pytest.raises(shoal.Error, match="must run itself"):
        source[0].one(Store.run)(push_and_wait, channel, target).result()


@pytest.mark.parametrize("keeps_source", [True, False])
def test_stopping_one_side_frees_the_others_end(check, keeps_source):
    @check
    def program():
        def held():
            return len(os.listdir("/proc/self/fd"))

        def holding(version):
            return lambda actor: vars(actor).setdefault("tensors", model(version))

        kept, stopped = spawn(), spawn()
        source, target = (kept, stopped) if keeps_source else (stopped, kept)
        before = kept.one(Actor.run)(held).result()
        shoal.weights.connect(source, holding(1), target, holding(POISON)).push().result()
        assert kept.one(Actor.run)(held).result() > before
        stopped.stop()
        assert kept.one(Actor.run)(held).result() == before


@pytest.mark.parametrize("stops_source", [True, False])
def test_freeing_a_channel_does_not_wait_for_async_calls(check, stops_source):
    @check
    def program(cluster):
        class Looper:
            def __init__(self, version):
                self.halted, self.tensors = asyncio.Event(), model(version)

            def weights(self):
                return self.tensors

            async def loop(self):
                await self.halted.wait()

            def halt(self):
                self.halted.set()
                return version_of(self.tensors)

        source, target = cluster.spawn(Looper)(1), cluster.spawn(Looper)(POISON)
        channel = shoal.weights.connect(source, "weights", target, "weights")
        pushed = channel.push()
        looping = target.one("loop")()
        source.stop() if stops_source else channel.close()
        assert target.one("halt")().result() == 1
        looping.result()
        assert pushed.result().version == 1


def test_pushes_that_race_a_restart_leave_the_channel_usable(cluster, source):
    class Sampler(Store):
        def __init__(self):
            self.tensors = model(POISON)

    target = cluster.spawn(Sampler, 1, **FORKED)()
    channel = connect(source, target)
    with ThreadPoolExecutor(1) as elsewhere:
        for _ in range(5):
            restart = elsewhere.submit(target.restart)
            while not restart.done():
                with contextlib.suppress(shoal.Error):
                    channel.push().result()
            restart.result()
            channel.push().result()
            assert versions(target) == [1]
    target.stop()
