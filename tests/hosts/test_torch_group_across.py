"""Process groups across meshes on several hosts."""

import re
import sys

import psutil
from prelude import raised, spawn, step
from testbed import Testbed, need

import shoal


def total(group):
    import torch

    value = torch.ones(2**18)
    torch.distributed.all_reduce(value, group=group.get())
    return value[-1].item()


def totals(members):
    group = shoal.torch_group(members)
    calls = [mesh.all("run")(total, group) for mesh in members]
    return [value for call in calls for value in call.result()]


def test_a_firewall_is_named_and_then_the_group_forms_where_peers_reach_it(bed, across):
    n1, n2, _ = bed.nodes
    for node in n1, n2:  # an interface that leads nowhere, which the workers are even told to use
        node.ip("link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0")

    def program():
        places = spawn(2, hosts=2)
        options = {"preload": ["torch"], "env": {"GLOO_SOCKET_IFNAME": "docker0"}}
        members = [spawn(1, name="trainer", beside=places[0], **options)]
        members.append(spawn(2, name="sampler", beside=places[1], **options))
        step("placed")
        text = str(raised(shoal.Error, shoal.torch_group, members))
        assert "trainer[0] on n1; sampler[0], sampler[1] on n2" in text, text
        assert re.search(r"n2 \(10.77.0.2\) cannot reach n1 at 10.77.0.1:\d+: no answer", text), text
        step("refused")
        assert totals(members) == [3] * 3

        def listening():
            return {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}

        assert members[0].all("run")(listening).result() == [{"10.77.0.1"}]
        assert "torch" not in sys.modules

    driver = across(bed, program, nodes=[n1, n2])
    driver.expect("placed")
    n1.drop(n2)
    driver.send()
    driver.expect("refused")
    n1.mend()
    driver.send()
    driver.finish()
    assert n2.traffic()[0] > 2**20


def test_the_drivers_host_takes_part_over_ipv6(across):
    need()
    with Testbed(1, ipv6=True) as bed:

        def program():
            assert totals([spawn(2, hosts=2)[::-1]]) == [2, 2]

        across(bed, program, with_driver=True).finish()
