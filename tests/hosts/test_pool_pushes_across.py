"""Pushes into a pool whose members are on several hosts."""

import os
import signal

from prelude import spawn, step
from weight_values import fill, poison, version_of

from shoal import weights
from shoal._util import timeouts

MIB = 2**20


class Store:
    def __init__(self):
        self.tensors = {"w": poison(16 * MIB, "uint8")}

    def weights(self):
        return self.tensors

    def fill(self, version):
        fill(self.tensors, version)

    def state(self):
        return weights.version(), version_of(self.tensors)

    def freeze_in_next_transfer(self):
        from shoal.weights._transport.native import Receiving

        def freeze(mover, *args):
            del Receiving._move_until
            os.kill(os.getpid(), signal.SIGSTOP)
            mover._move_until(*args)

        Receiving._move_until = freeze
        return os.getpid()


def test_members_share_a_chain_and_do_without_one_that_freezes_or_is_lost(bed, across):
    def program():
        timeouts.PROMPT_MEMBER = 1
        n = spawn(3, hosts=3)
        source, mesh = spawn(1, Store, beside=n[0]), spawn(2, Store, beside=n[1:]).ready()
        pool = mesh.pool()
        channel = weights.connect(source, "weights", pool, "weights")

        def push(version):
            source.all("fill")(version)
            return channel.push().result().lagging

        step("connected")
        assert push(1) == ()
        step("pushed")
        frozen = mesh[0].one("freeze_in_next_transfer")().result()
        assert push(2) == (0,)
        assert pool.call("state")().result() == (2, 2)
        step(f"frozen {frozen}")
        assert pool.all("state")().result() == [(2, 2)] * 2
        step("caught up")
        assert push(3) == (1,)
        assert pool.call("state")().result() == (3, 3)

    driver = across(bed, program)
    driver.expect("connected")
    sent = bed.nodes[0].traffic()[1]
    driver.send()
    driver.expect("pushed")
    assert 16 < (bed.nodes[0].traffic()[1] - sent) / MIB < 20
    driver.send()
    os.kill(int(driver.read_line().split()[1]), signal.SIGCONT)
    driver.send()
    driver.expect("caught up")
    bed.nodes[2].kill_all()
    driver.send()
    driver.finish()
