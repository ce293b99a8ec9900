"""Weight pushes between test hosts."""

import textwrap
import time

import pytest

MIB = 2**20

HELPERS = """
import re, zlib
import numpy as np
import psutil
from shoal import weights

MIB = 2**20

class Store:
    def __init__(self, make):
        self.tensors = make(shoal.context().rank)

    def weights(self):
        return self.tensors

    def run(self, function):
        return function(self.tensors)

def holders(name, size, make, **options):
    return cluster.spawn(Store, size, name=name, **options)(make)

def flat(mib):
    return lambda rank: {"w": np.zeros(mib * MIB, "uint8")}

def connect(source, target, **options):
    return weights.connect(source, "weights", target, "weights", **options)

def on(mesh, function):
    return mesh.all("run")(function).result()

def fill(mesh, value):
    on(mesh, lambda tensors: tensors["w"].fill(value))

def values(mesh):
    return on(mesh, lambda tensors: {int(tensors["w"].min()), int(tensors["w"].max())})

def error_of(function, *args, kind=shoal.Error):
    try:
        function(*args)
    except kind as error:
        return error
    raise AssertionError("it did not fail")

def step(word):
    print(word, flush=True)
    input()

n = spawn(hosts, hosts=hosts)  # to put meshes beside
"""


@pytest.fixture
def run(bed, across):
    def run(body, hosts=3, **options):
        return across(bed, f"hosts = {hosts}{HELPERS}{textwrap.dedent(body)}", **options)

    return run


def received_during(driver, word, machines):
    """MiB that each gets from when the driver is let go on until it says the word."""
    before = [machine.traffic()[0] for machine in machines]
    driver.send()
    driver.expect(word)
    return [(machine.traffic()[0] - then) / MIB for machine, then in zip(machines, before, strict=True)]


def test_resharding_and_casts_dense_and_then_as_deltas(run):
    run("""
        def whole(version):
            matrix = np.random.default_rng(0).standard_normal((1001, 2050)).astype("float32")
            matrix[::7, ::5] += version
            return matrix

        def part(rank, ranks, size):
            return slice(size * rank // ranks, size * (rank + 1) // ranks)

        def by_rows(rank, version=0):
            rows = part(rank, 4, 1001)
            shard = weights.Shard(whole(version)[rows].copy(), (1001, 2050), (rows.start, 0))
            return {"w": shard, "step": np.array(version), "none": np.zeros((0, 3))}

        def by_columns(rank):
            columns = part(rank, 3, 2050)
            view = np.zeros((columns.stop - columns.start, 1001), "float16").T
            shard = weights.Shard(view, (1001, 2050), (0, columns.start))
            return {"w": shard, "step": np.array(-1), "none": np.zeros((0, 3))}

        def is_right(tensors, version):
            expected = whole(version)[:, part(shoal.context().rank, 3, 2050)].astype("float16")
            return np.array_equal(tensors["w"].tensor, expected) and tensors["step"] == version

        # Each target has sources on another host, and two have some on their own.
        source, target = holders("source", 4, by_rows, hosts=2), holders("target", 3, by_columns, hosts=3)
        channel = connect(source, target, delta=True)
        for version in 1, 2, 3:
            on(source, lambda tensors: tensors.update(by_rows(shoal.context().rank, version)))
            report = channel.push().result()
            assert report.version == version
            assert (report.bytes_moved < 1001 * 2050) == (version > 1)
            assert on(target, lambda tensors: is_right(tensors, version)) == [True] * 3
    """).finish()


def test_workers_that_both_give_and_take_swap_halves(run):
    run("""
        def half(value, index):
            return {"w": weights.Shard(np.full(8 * MIB, value, "uint8"), (16 * MIB,), (index * 8 * MIB,))}

        source = holders("source", 2, lambda rank: half(rank + 1, rank), hosts=2)
        target = holders("target", 2, lambda rank: half(0, 1 - rank), inside=source)
        connect(source, target).push().result()
        assert on(target, lambda tensors: np.unique(tensors["w"].tensor).tolist()) == [[2], [1]]
    """).finish()


def test_pushes_in_a_row_from_the_driver_and_a_worker_leave_no_descriptors(run):
    body = """
        source, target = holders("source", 2, flat(2), hosts=2), holders("target", 5, flat(2), hosts=3)
        channel = connect(source, target, delta=True)
        channel.push().result()
        sockets = lambda: on(source, lambda _: len(psutil.Process().net_connections("tcp")))
        before, seen = sockets(), []
        pusher = n[2].one("run")(lambda: [channel.push().result().version for _ in range(20)])
        for value in range(20):
            source.all("run")(lambda tensors, value=value: tensors["w"].fill(value))
            channel.push()
            seen.append(target.all("run")(lambda tensors: {int(tensors["w"].min()), int(tensors["w"].max())}))
        assert [call.result() for call in seen] == [[{value}] * 5 for value in range(20)]
        assert len(set(pusher.result())) == 20
        assert channel.push().result().version == 42
        while sockets() != before:
            pass
    """
    run(body, with_driver=True).finish()


def test_cancelled_pushes_leave_nothing_and_a_restarted_target_copies_a_peer_on_another_host(run):
    body = """
        source = holders("source", 1, flat(1), beside=n[0])
        target = holders("target", 2, flat(1), beside=n[1:])
        channel = connect(source, target)
        fill(source, 7)
        channel.push().result()
        held = lambda mesh: on(mesh, lambda _: (psutil.Process().num_fds(), psutil.Process().num_threads()))
        before = held(source), held(target[1])

        def push_and_cancel(source, channel):
            source.all("run")(lambda _: time.sleep(0.02))
            return channel.push().cancel()

        assert any([n[2].one("run")(push_and_cancel, source, channel).result() for _ in range(10)])
        channel.push().result()
        fill(source, 8)
        target[0].restart()
        assert values(target) == [{7}] * 2
        while (held(source), held(target[1])) != before:
            pass
    """
    run(body).finish()


def test_a_refusal_on_one_host_writes_nothing_on_another_and_a_later_failure_tears(run):
    run("""
        def before(actor):
            if os.path.exists("refuse") and shoal.context().rank == 1:
                raise KeyError("not now")

        def one_by_one(actor):
            yield "w", actor.tensors["w"]
            if os.path.exists("break"):
                raise KeyError("half way")
            yield "x", actor.tensors["x"]

        two = lambda rank: flat(8)(rank) | {"x": np.zeros(1)}
        source, target = holders("source", 1, two, beside=n[0]), holders("target", 2, two, beside=n[1:])
        channel = weights.connect(source, one_by_one, target, "weights", before=before)
        fill(source, 1)
        touch("refuse")
        assert error_of(channel.push().result, kind=KeyError).args == ("not now",)
        assert values(target) == [{0}, {0}]
        os.rename("refuse", "break")
        assert error_of(channel.push().result, kind=KeyError).args == ("half way",)
        assert [type(error_of(values, target[rank])) for rank in (0, 1)] == [weights.Incomplete] * 2
        os.remove("break")
        assert channel.push().result().version == 1
        assert values(target) == [{1}, {1}]
    """).finish()


def test_a_broadcast_crosses_once_for_each_host_and_a_delta_sends_little(bed, run):
    driver = run("""
        source = holders("source", 1, flat(16), beside=n[0])
        target = holders("target", 4, flat(16), beside=n[1:])
        channel = connect(source, target, delta=True)
        digests = lambda mesh: on(mesh, lambda tensors: zlib.crc32(tensors["w"]))

        def push(word):
            channel.push().result()
            assert digests(target) == digests(source) * 4
            step(word)

        fill(source, 1)
        step("connected")
        push("dense")
        on(source, lambda tensors: tensors["w"][::1000].fill(2))
        push("delta")
        on(target[3], lambda tensors: tensors["w"][5:6].fill(9))
        push("mended")
    """)
    driver.expect("connected")
    assert all(16 < size < 20 for size in received_during(driver, "dense", bed.nodes[1:]))
    assert all(size < 1 for size in received_during(driver, "delta", bed.nodes[1:]))
    assert 16 < received_during(driver, "mended", bed.nodes[2:])[0] < 20
    driver.send()
    driver.finish()


def test_a_firewall_between_one_pair_is_named_and_nothing_is_written(bed, run):
    driver = run("""
        source = holders("source", 1, flat(1), beside=n[0])
        target = holders("target", 2, flat(1), beside=n[1:])
        channel = connect(source, target)
        fill(source, 1)
        step("connected")
        text = str(error_of(channel.push().result))
        assert "target[1] (10.77.0.3) cannot reach source[0] at 10.77.0.1:" in text, text
        assert values(target) == [{0}, {0}]
        step("refused")
        assert channel.push().result().version == 1
        assert values(target) == [{1}, {1}]
    """)
    driver.expect("connected")
    bed.nodes[0].drop(bed.nodes[2])
    driver.send()
    driver.expect("refused")
    bed.nodes[0].mend()
    driver.send()
    driver.finish()


MID_PUSH = """
source = holders("source", 1, flat(64), beside=n[0])
target = holders("target", 2, flat(64), beside=n[1])
channel = connect(source, target)
fill(source, 1)
channel.push().result()
fill(source, 2)
step("whole")
push = channel.push()
"""


@pytest.fixture
def mid_push(bed, run):
    """Returns once n2 has a part of a push from n1, whose rest would take a minute until `hurry()`."""

    def mid_push(body):
        n1, n2, _ = bed.nodes
        driver = run(MID_PUSH + textwrap.dedent(body), hosts=2, lost_after=3)
        driver.expect("whole")
        n1.throttle("10mbit")
        before = n2.traffic()[0]
        driver.send()
        while n2.traffic()[0] < before + MIB:
            assert driver.process.poll() is None, driver.stderr
            time.sleep(0.01)
        return driver

    return mid_push


def test_a_firewall_in_the_middle_of_a_push(bed, mid_push):
    n1, n2, _ = bed.nodes
    driver = mid_push("""
        text = str(error_of(push.result))
        assert re.search(r"\\[\\d\\] failed during the push: no answer from 10.77.0.[12]", text), text
        assert [type(error_of(values, target[rank])) for rank in (0, 1)] == [weights.Incomplete] * 2
        step("torn")
        channel.push().result()
        assert values(target) == [{2}, {2}]
    """)
    n2.drop(n1)
    n1.hurry()
    driver.expect("torn")
    n2.mend()
    driver.send()
    driver.finish()


def test_the_sources_host_is_cut_off_and_its_targets_are_never_served_torn(bed, mid_push):
    n1, n2, n3 = bed.nodes
    driver = mid_push("""
        assert isinstance(error := error_of(push.result), shoal.HostLost), error
        assert [type(error_of(values, target[rank])) for rank in (0, 1)] == [weights.Incomplete] * 2
        source.restart()
        fill(source, 3)
        assert channel.push().result().version == 2
        assert values(target) == [{3}, {3}]
    """)
    n1.drop(bed.login, n2, n3)
    driver.finish()


def test_the_targets_host_is_cut_off_and_a_restart_on_a_spare_one_catches_up(bed, mid_push):
    n1, n2, n3 = bed.nodes
    driver = mid_push("""
        assert isinstance(error := error_of(push.result), shoal.HostLost), error
        target.restart()
        assert values(target) == [{2}, {2}]
        assert on(target, lambda _: shoal.context().host) == ["n3"] * 2
    """)
    n2.drop(bed.login, n1, n3)
    n1.hurry()
    driver.finish()


def test_the_receiver_that_carries_a_hosts_stream_dies_and_its_mate_is_whole(bed, mid_push):
    driver = mid_push("""
        input()
        os.kill(target.status()[0].pid, signal.SIGKILL)
        assert isinstance(error_of(push.result), shoal.WorkerDied)
        step("dead")
        assert values(target[1]) == [{2}]
    """)
    driver.send()
    driver.expect("dead")
    bed.nodes[0].hurry()
    driver.send()
    driver.finish()
