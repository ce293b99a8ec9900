"""A channel that forms its own gloo group, or uses NIXL, between test hosts."""

import os
import signal

import psutil
import pytest
from nixl_package import nixl_folder, ucx_on
from prelude import raised, spawn, step
from weight_values import POISON, fill, model, version_of

import shoal
from shoal import weights

SIZE = 2**20  # of each of four arrays


class Holder:
    def __init__(self):
        self.arrays, self.victim = model(POISON, "abcd", SIZE, "uint8"), None

    def weights(self):
        return self.arrays

    def one_at_a_time(self):
        for name, array in self.arrays.items():
            if name == "c" and self.victim:
                victim, self.victim = self.victim, None
                os.kill(victim, signal.SIGKILL)
            yield name, array

    def run(self, function, *args):
        return function(self, *args)


def on(mesh, function, *args):
    return mesh.all("run")(function, *args).result()


def listening(_):
    return {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}


@pytest.mark.parametrize(
    "transport", ["gloo", pytest.param("nixl", marks=[pytest.mark.frameworks, pytest.mark.timeout(300)])]
)
def test_hosts_relay_and_go_round_the_dead_and_the_push_after_a_death_is_whole(
    bed, across, monkeypatch, transport
):
    if transport == "nixl":
        monkeypatch.setenv("PYTHONPATH", nixl_folder(), prepend=":")
    forked = {"preload": ["torch"], "threads": 1, "env": ucx_on("eth0")}

    def program():
        hosts = spawn(3, hosts=3)
        source = spawn(1, Holder, name="source", beside=hosts[0], **forked)
        target = spawn(3, Holder, name="target", beside=hosts, **forked)
        channel = weights.connect(source, "one_at_a_time", target, "weights", transport=transport)

        def push(version):
            on(source, lambda holder: fill(holder.arrays, version))
            report = channel.push().result()
            assert on(target, lambda holder: version_of(holder.arrays)) == [version] * 3
            return report

        assert push(1).transports.keys() == {"shared_memory", transport}
        assert on(source, listening) + on(target[1:], listening) == [{f"10.77.0.{n}"} for n in (1, 2, 3)]
        step("formed")
        push(2)
        step("pushed")
        for version, victim, label in (3, target[1], "target[1]"), (4, source, "source[0]"):
            on(source, lambda holder, version: fill(holder.arrays, version), version)
            on(source, setattr, "victim", victim.status()[0].pid)
            assert label in str(raised(shoal.WorkerDied, channel.push().result))
            if victim is source:
                assert type(raised(shoal.Error, on, target[2], bool)) is weights.Incomplete
            else:
                assert on(target[::2], lambda holder: version_of(holder.arrays)) == [version] * 2
            victim.restart()
            push(version)

    driver = across(bed, program)
    driver.expect("formed")
    before = [node.traffic()[1] for node in bed.nodes]
    driver.send()
    driver.expect("pushed")
    sent = [(node.traffic()[1] - then) / (4 * SIZE) for node, then in zip(bed.nodes, before, strict=True)]
    assert sent == pytest.approx([1, 1, 0], abs=0.1)
    driver.send()
    driver.finish()
