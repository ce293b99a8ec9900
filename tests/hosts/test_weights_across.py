"""Weight pushes between test hosts."""

import os
import re
import signal
import socket
import sys
import time
import zlib

import numpy as np
import psutil
import pytest
from prelude import raised, spawn, step, touch
from weight_values import POISON, fill, poison, values, version_of

import shoal
from shoal import weights
from shoal._net import handshake
from shoal.weights._endpoint import steps

MIB = 2**20


class Store:
    def __init__(self, make):
        self.tensors = make(shoal.context().rank)

    def weights(self):
        return self.tensors

    def run(self, function, *args):
        return function(self.tensors, *args)


def holders(name, size, make, **options):
    return spawn(size, Store, [make], name=name, **options)


def flat(mib):
    return lambda rank: {"w": poison(mib * MIB, "uint8")}


def connect(source, target, **options):
    return weights.connect(source, "weights", target, "weights", **options)


def on(mesh, function, *args):
    return mesh.all("run")(function, *args).result()


def versions(mesh):
    return on(mesh, version_of)


def is_torn(mesh):
    return all(
        type(raised(shoal.Error, versions, mesh[rank])) is weights.Incomplete for rank in range(len(mesh))
    )


def received_during(driver, word, machines):
    """MiB that each gets from when the driver is let go on until it says the word."""
    before = [machine.traffic()[0] for machine in machines]
    driver.send()
    driver.expect(word)
    return [(machine.traffic()[0] - then) / MIB for machine, then in zip(machines, before, strict=True)]


def test_resharding_and_casts_dense_and_then_as_deltas(bed, across):
    def program():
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
            view = poison((columns.stop - columns.start, 1001), "float16").T
            shard = weights.Shard(view, (1001, 2050), (0, columns.start))
            return {"w": shard, "step": np.array(-1), "none": np.zeros((0, 3))}

        def is_right(tensors, version):
            expected = whole(version)[:, part(shoal.context().rank, 3, 2050)].astype("float16")
            return np.array_equal(tensors["w"].tensor, expected) and tensors["step"] == version

        # Each target has sources on another host, and two have some on their own.
        source, target = holders("source", 4, by_rows, hosts=2), holders("target", 3, by_columns, hosts=3)
        channel = connect(source, target, delta=True)
        for version in 1, 2, 3:
            on(
                source,
                lambda tensors, version: tensors.update(by_rows(shoal.context().rank, version)),
                version,
            )
            report = channel.push().result()
            assert report.version == version
            assert (report.bytes_moved < 1001 * 2050) == (version > 1)
            assert on(target, is_right, version) == [True] * 3

    across(bed, program).finish()


def test_workers_that_both_give_and_take_swap_halves(bed, across):
    def program():
        def half(whole, index):
            return {"w": weights.Shard(np.split(whole, 2)[index], whole.shape, (index * 8 * MIB,))}

        def has_the_other_half(tensors):
            expected = half(values(16 * MIB, 1, "uint8"), 1 - shoal.context().rank)
            return np.array_equal(tensors["w"].tensor, expected["w"].tensor)

        source = holders("source", 2, lambda rank: half(values(16 * MIB, 1, "uint8"), rank), hosts=2)
        target = holders("target", 2, lambda rank: half(poison(16 * MIB, "uint8"), 1 - rank), inside=source)
        connect(source, target).push().result()
        assert on(target, has_the_other_half) == [True] * 2

    across(bed, program).finish()


def test_pushes_in_a_row_from_the_driver_and_a_worker_leave_no_descriptors(bed, across):
    def program():
        def sockets():
            return on(source, lambda _: len(psutil.Process().net_connections("tcp")))

        n = spawn(3, hosts=3)
        source, target = holders("source", 2, flat(2), hosts=2), holders("target", 5, flat(2), hosts=3)
        channel = connect(source, target, delta=True)
        channel.push().result()
        before, seen = sockets(), []
        pusher = n[2].one("run")(lambda: [channel.push().result().version for _ in range(20)])
        for version in range(20):
            source.all("run")(fill, version)
            channel.push()
            seen.append(target.all("run")(version_of))
        assert [call.result() for call in seen] == [[version] * 5 for version in range(20)]
        assert len(set(pusher.result())) == 20
        assert channel.push().result().version == 42
        while sockets() != before:
            pass

    across(bed, program, with_driver=True).finish()


def test_cancelled_pushes_leave_nothing_and_a_restarted_target_copies_a_peer_on_another_host(bed, across):
    def program():
        n = spawn(3, hosts=3)
        source = holders("source", 1, flat(1), beside=n[0])
        target = holders("target", 2, flat(1), beside=n[1:])
        channel = connect(source, target)
        on(source, fill, 7)
        channel.push().result()

        def held(mesh):
            return on(mesh, lambda _: (psutil.Process().num_fds(), psutil.Process().num_threads()))

        before = held(source), held(target[1])

        def push_and_cancel(source, channel):
            source.all("run")(lambda _: time.sleep(0.02))
            return channel.push().cancel()

        assert sum(n[2].one("run")(push_and_cancel, source, channel).result() for _ in range(10)) > 0
        channel.push().result()
        on(source, fill, 8)
        target[0].restart()
        assert versions(target) == [7] * 2
        channel.push().result()
        while (held(source), held(target[1])) != before:
            pass

    across(bed, program).finish()


def test_a_refusal_on_one_host_writes_nothing_on_another_and_a_later_failure_tears(bed, across):
    def program():
        def before(actor):
            if os.path.exists("refuse") and shoal.context().rank == 1:
                raise KeyError("not now")

        def one_by_one(actor):
            yield "w", actor.tensors["w"]
            if os.path.exists("break"):
                raise KeyError("half way")
            yield "x", actor.tensors["x"]

        def two(rank):
            return flat(8)(rank) | {"x": poison(3)}

        n = spawn(3, hosts=3)
        source, target = holders("source", 1, two, beside=n[0]), holders("target", 2, two, beside=n[1:])
        channel = weights.connect(source, one_by_one, target, "weights", before=before)
        on(source, fill, 1)
        touch("refuse")
        assert raised(KeyError, channel.push().result).args == ("not now",)
        assert versions(target) == [POISON, POISON]
        os.rename("refuse", "break")
        assert raised(KeyError, channel.push().result).args == ("half way",)
        assert is_torn(target)
        os.remove("break")
        assert channel.push().result().version == 1
        assert versions(target) == [1, 1]

    across(bed, program).finish()


def test_a_broadcast_leaves_its_source_once_and_reaches_each_host_once_and_a_delta_sends_little(bed, across):
    def program():
        n = spawn(3, hosts=3)
        source = holders("source", 1, flat(16), beside=n[0])
        target = holders("target", 4, flat(16), beside=n[1:])
        channel = connect(source, target, delta=True)

        def digests(mesh):
            return on(mesh, lambda tensors: zlib.crc32(tensors["w"]))

        def push(word):
            channel.push().result()
            assert digests(target) == digests(source) * 4
            step(word)

        on(source, fill, 1)
        step("connected")
        push("dense")
        on(source, lambda tensors: np.copyto(tensors["w"][::1000], values(16 * MIB, 2, "uint8")[::1000]))
        push("delta")
        on(target[3], lambda tensors: tensors["w"][5:6].fill(POISON))
        push("mended")

    driver = across(bed, program)
    driver.expect("connected")
    sent = bed.nodes[0].traffic()[1]
    assert all(16 < size < 20 for size in received_during(driver, "dense", bed.nodes[1:]))
    assert bed.nodes[0].traffic()[1] - sent < 20 * MIB
    assert all(size < 1 for size in received_during(driver, "delta", bed.nodes[1:]))
    assert 16 < received_during(driver, "mended", bed.nodes[2:])[0] < 20
    driver.send()
    driver.finish()


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_firewall_between_one_pair_is_named_and_nothing_is_written(bed, across, snapshot):
    def program():
        n = spawn(3, hosts=3)
        source = holders("source", 1, flat(1), beside=n[0])
        target = holders("target", 2, flat(1), beside=n[1:])
        channel = connect(source, target, snapshot=snapshot)
        on(source, fill, 1)
        on(target, lambda *_: setattr(handshake, "CONNECT_SECONDS", 1))
        step("connected")
        text = str(raised(shoal.Error, channel.push().result))
        assert "target[1] (10.77.0.3) cannot reach source[0] at 10.77.0.1:" in text, text
        assert versions(target) == [POISON, POISON]
        step("refused")
        assert channel.push().result().version == 1
        assert versions(target) == [1, 1]

    driver = across(bed, program)
    driver.expect("connected")
    bed.nodes[0].drop(bed.nodes[2])
    driver.send()
    driver.expect("refused")
    bed.nodes[0].mend()
    driver.send()
    driver.finish()


def begin_push(hosts=2):
    """From n1 to n2, or by way of n2 to n3 as well, of version 2, once the test lets it."""
    n = spawn(hosts, hosts=hosts)
    source = holders("source", 1, flat(64), beside=n[0])
    target = holders("target", 2, flat(64), beside=n[1:])
    channel = connect(source, target)
    on(source, fill, 1)
    channel.push().result()
    on(source, fill, 2)
    step("whole")
    return source, target, channel, channel.push()


@pytest.fixture
def mid_push(bed, across):
    """Returns once n2 has a part of a push from n1, whose rest would take a minute until `hurry()`."""

    def mid_push(program):
        n1, n2, _ = bed.nodes
        driver = across(bed, program, lost_after=3)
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

    @mid_push
    def driver():
        _, target, channel, push = begin_push()
        text = str(raised(shoal.Error, push.result))
        assert re.search(r"\[\d\] failed during the push: no answer from 10.77.0.[12]", text), text
        assert is_torn(target)
        step("torn")
        channel.push().result()
        assert versions(target) == [2, 2]

    n2.drop(n1)
    n1.hurry()
    driver.expect("torn")
    n2.mend()
    driver.send()
    driver.finish()


def test_the_sources_host_is_cut_off_and_its_targets_are_never_served_torn(bed, mid_push):
    n1, n2, n3 = bed.nodes

    @mid_push
    def driver():
        source, target, channel, push = begin_push()
        raised(shoal.HostLost, push.result)
        assert is_torn(target)
        source.restart()
        on(source, fill, 3)
        assert channel.push().result().version == 2
        assert versions(target) == [3, 3]

    n1.drop(bed.login, n2, n3)
    driver.finish()


def test_the_targets_host_is_cut_off_and_a_restart_on_a_spare_one_catches_up(bed, mid_push):
    n1, n2, n3 = bed.nodes

    @mid_push
    def driver():
        _, target, _, push = begin_push()
        raised(shoal.HostLost, push.result)
        target.restart()
        assert versions(target) == [2, 2]
        assert on(target, lambda _: shoal.context().host) == ["n3"] * 2

    n2.drop(bed.login, n1, n3)
    n1.hurry()
    driver.finish()


def finish_after_a_death(bed, driver):
    """The link stays slow until the program has killed a receiver."""
    driver.send()
    driver.expect("dead")
    bed.nodes[0].hurry()
    driver.send()
    driver.finish()


def test_the_receiver_that_carries_a_hosts_stream_dies_and_its_mate_is_whole(bed, mid_push):
    @mid_push
    def driver():
        _, target, _, push = begin_push()
        input()
        os.kill(target.status()[0].pid, signal.SIGKILL)
        raised(shoal.WorkerDied, push.result)
        step("dead")
        assert versions(target[1]) == [2]

    finish_after_a_death(bed, driver)


def test_the_host_that_forwards_dies_and_the_next_is_whole(bed, mid_push):
    @mid_push
    def driver():
        _, target, channel, push = begin_push(hosts=3)
        input()
        os.kill(target.status()[0].pid, signal.SIGKILL)
        assert "target[0]" in str(raised(shoal.WorkerDied, push.result))
        step("dead")
        assert versions(target[1]) == [2]
        target[0].restart()
        assert channel.push().result().version == 3
        channel.verify().result()

    finish_after_a_death(bed, driver)


def test_hosts_that_cannot_forward_to_each_other_are_fed_by_the_source(bed, mid_push):
    n1, n2, n3 = bed.nodes

    @mid_push
    def driver():
        source, target, channel, push = begin_push(hosts=3)
        assert push.result().version == 2
        assert versions(target) == [2, 2]
        on(target, lambda *_: setattr(handshake, "CONNECT_SECONDS", 0.5))
        on(source, fill, 3)
        assert "could not reach the one that was to forward" in channel.push().result().transports["tcp"]
        assert versions(target) == [3, 3]

    n2.drop(n3)
    n1.hurry()
    driver.finish()


def test_connections_that_broke_between_pushes_are_made_again(bed, across):
    def program():
        n = spawn(3, hosts=3)
        source, target = (
            holders("source", 1, flat(1), beside=n[0]),
            holders("target", 2, flat(1), beside=n[1:]),
        )
        channel = connect(source, target)

        def cut(_):
            ports = {
                port
                for ends in steps._channels.values()
                for end in (ends.sender, ends.receiver)
                if end
                for _, port in end._connections._site.ports
            }
            for one in psutil.Process().net_connections("tcp"):
                if one.laddr.port in ports and one.raddr:
                    with socket.socket(fileno=os.dup(one.fd)) as connection:
                        connection.shutdown(socket.SHUT_RDWR)

        for version in range(1, 6):
            on(source, fill, version)
            assert channel.push().result().transports == {"tcp": "the ends are on different hosts"}
            assert versions(target) == [version] * 2
            on(source, cut)
            on(target, cut)

    across(bed, program).finish()


def test_bare_ends_cross_hosts_with_no_group(bed, across):
    def program():
        def describe(tensors, is_sender):
            sys.end = (weights.Sender if is_sender else weights.Receiver)(tensors)
            return sys.end.describe().to_text()

        n = spawn(3, hosts=3)
        source, target = holders("source", 1, flat(8), beside=n[0]), holders("target", 3, flat(8), beside=n)
        texts = on(source, describe, True) + on(target, describe, False)
        for mesh in source, target:
            on(mesh, lambda _: sys.end.connect(map(weights.Description.from_text, texts)))
        for version in 5, 9:
            on(source, fill, version)
            sent = source.all("run")(lambda _, version: sys.end.send(version=version), version)
            reports = on(target, lambda _: sys.end.receive())
            assert [list(report.transports) for report in reports] == [["shared_memory"], ["tcp"], ["tcp"]]
            assert {report.version for report in reports + sent.result()} == {version}
            assert versions(target) == [version] * 3

    across(bed, program).finish()
