"""Pools and queues on several hosts, some of which go."""

import os
import signal
import time

from prelude import cluster, error_of, forever, raised, spawn, step

import shoal

GPUS = {name: {"CUDA_VISIBLE_DEVICES": name + "-gpu"} for name in ("n1", "n2", "n3")}


def host():
    return shoal.context().host


def test_a_pool_grows_onto_other_hosts_and_outlives_their_loss(bed, across, terminal):
    def program():
        pool = spawn(1, gpus=1).pool()
        pool.resize(2).result()
        assert pool.all("run")(host).result() == ["n1", "n2"]
        assert [pool.call("run", key=key)(host).result() for key in "ab"] == ["n1", "n2"]
        running, waiting = (pool.call("run", key="b")(forever, "running") for _ in range(2))
        assert raised(shoal.HostLost, running.result).started
        assert raised(shoal.KeyMoved, waiting.result).started is False
        while pool.all("run")(host).result() != ["n1", "n3"]:
            time.sleep(0.01)
        step("replaced")
        while len(pool) > 1:
            time.sleep(0.01)
        assert pool.call("run")(host).result() == "n3"
        assert isinstance(error_of(pool.resize(2)), shoal.PlacementError)

    driver = across(bed, program, variables=GPUS)
    driver.expect("running")
    bed.nodes[1].kill_all()
    driver.expect("replaced")
    assert "lost with" not in terminal.json("doctor")["verdict"]["text"]
    bed.nodes[0].kill_all()
    driver.send()
    driver.finish()
    assert "pool 'actor' goes on with 1 member" in driver.stderr
    assert terminal.json("doctor")["verdict"]["kind"] == "ended"


def test_a_replacement_goes_elsewhere_if_its_host_is_lost_as_it_is_placed(bed, across):
    def program():
        from shoal._cluster.allocation import Allocation

        def lose_the_host(allocation):
            if (chosen := allocation.slots[0].host).name != "n3":
                print(chosen.name, flush=True)
                while not chosen.loss:
                    time.sleep(0.01)

        pool = spawn(1).ready().pool()
        Allocation.check_reach = lose_the_host
        error_of(pool.call("run")(os._exit, 1))
        assert pool.call("run")(host).result() == "n3"

    driver = across(bed, program)
    for node in bed.nodes[:2]:
        driver.expect(node.name)
        node.kill_all()
    driver.finish()


def with_items_on_two_hosts():
    """Returns the queue, and the workers on n1, n2 and n3."""
    queue, mesh = cluster.queue("items"), spawn(3, hosts=3)
    for number in range(6):
        mesh[number % 2].one("run")(lambda n: queue.put(bytes([n]) * 10**n).result(), number).result()
    return queue, mesh


def test_a_lost_hosts_items_are_counted_and_fail_a_program_that_does_not_ask(bed, across):
    def program():
        queue, mesh = with_items_on_two_hosts()
        served = queue.take(2)
        error_of(mesh[1].one("run")(forever, "put"))
        raised(shoal.HostLost, served.result)
        items = mesh[2].one("run")(lambda: queue.take(3).result()).result()
        assert items == [bytes([n]) * 10**n for n in (0, 2, 4)]
        assert len(queue) == 0

    driver = across(bed, program)
    driver.expect("put")
    bed.nodes[1].kill_all()
    driver.finish(1)
    assert "queue 'items' has lost 2 items with host n2" in driver.stderr
    assert "queue 'items' lost 3 items. A program that expects such losses reads queue.lost" in driver.stderr


def test_a_host_that_leaves_in_order_hands_its_items_on(bed, across):
    def program():
        queue, mesh = with_items_on_two_hosts()
        os.kill(mesh[1].one("run")(os.getppid).result(), signal.SIGTERM)
        error_of(mesh[1].one("run")(forever))
        step("left")
        assert mesh[2].one("run")(lambda: queue.take(6).result()).result() == [
            bytes([n]) * 10**n for n in range(6)
        ]
        assert queue.lost == 0

    driver = across(bed, program, grace=1)
    driver.expect("left")
    driver.wait_for_stderr("host n2 was lost")
    driver.send()
    driver.finish()
