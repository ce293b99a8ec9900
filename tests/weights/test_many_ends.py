"""Plans and groups among more ends than can run here."""

import itertools
import random
import resource
from dataclasses import replace

import numpy as np
import pytest
from local_ends import described, together

import shoal
from shoal.weights import Description, Receiver, Sender
from shoal.weights._plan.description import Abilities, Part, Site
from shoal.weights._transport.round import Round
from shoal.weights._transport.topology import Topology

MOST_SOURCES = 10_240


def plan(end, senders, receivers, index):
    end._follow(Part(senders, receivers, is_sender=end._is_sender, index=index, source_name="any sender"))


def test_the_last_of_the_most_sources_can_feed_a_target():
    """One end that holds nothing stands for all the others."""
    given, taken = np.arange(100_000.0), np.zeros(100_000)
    with Sender({}) as idle, Sender({"w": given}) as last, Receiver({"w": taken}) as receiver:
        senders, receivers = [described(idle)] * (MOST_SOURCES - 1) + [described(last)], [described(receiver)]
        with pytest.raises(ValueError, match=r"at most 10240 source ranks.* has 10241 and 1"):
            plan(receiver, [senders[0], *senders], receivers, 0)
        for end, index in (idle, 0), (last, MOST_SOURCES - 1), (receiver, 0):
            plan(end, senders, receivers, index)
            end._meet(senders, receivers)
        this = Round(1, 1, 60)
        reports = together(
            lambda: idle._push(this, {}), lambda: last._push(this, {"w": given}), lambda: receiver._push(this)
        )
    assert [report.bytes_moved for report in reports] == [0, given.nbytes, given.nbytes]
    assert (taken == given).all()


def test_an_end_makes_room_for_a_socket_to_each_peer_or_says_why_it_cannot(drive):
    def program():
        def meet(peers):
            with Sender({"w": np.ones(1)}) as sender, Receiver({"w": np.ones(1)}) as receiver:
                senders, receivers = [described(sender, 1)] * peers, [described(receiver, 0)]
                plan(receiver, senders, receivers, 0)
                receiver._meet(senders, receivers)

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 500))
        meet(200)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (500, 500)
        try:
            meet(600)
        except shoal.Error as error:
            print(error)

    assert "a socket for each of 600 ends on other hosts, but may have only 500" in drive(program).finish()


@pytest.mark.parametrize("seed", range(50))
def test_what_a_topology_says_of_its_groups_is_true_of_them(seed):
    rng = random.Random(seed)
    blank = Description("", True, None, False, False, (0, 0, 0), None, 0)
    hosts = {end: rng.randrange(3) for end in range(rng.randint(2, 7))}
    gpus = {end: f"{host} {rng.randrange(4)}" for end, host in hosts.items()}
    ends = [
        replace(blank, address=(end, 0, 0), site=Site(str(host)), abilities=Abilities(gpu_id=gpus[end]))
        for end, host in hosts.items()
    ]
    senders = rng.randrange(1, len(ends))
    layouts = [rng.randrange(2) for _ in ends[senders:]]
    topology = Topology(ends[:senders], ends[senders:], layouts, hosts, False)

    groups = {number: some for end in topology.ends for number, some in topology.groups_of(end).items()}
    pairs = {pair for some in groups.values() for pair in itertools.combinations(sorted(some), 2)}
    across = {
        (sender, receiver)
        for sender, receiver in itertools.product(range(senders), range(senders, len(ends)))
        if hosts[sender] != hosts[receiver]
    }
    assert {(first, second) for first, second in pairs if first < senders <= second} == across
    assert ("share a GPU" in topology.why_not_nccl()) == any(gpus[one] == gpus[other] for one, other in pairs)
    chains = [topology.chain(source, layout) for source in topology.group_of for layout in (0, 1)]
    assert topology.has_forwarders == any(len(chain) > 2 for chain in chains)
