"""Ends with no cluster on several hosts, which here are only names. They use TCP over loopback."""

import dataclasses
import json
import random
import socket
import threading
import time

import psutil
import pytest
from local_ends import described, join, push, together
from weight_values import POISON, fill, model, version_of

import shoal
from shoal._net import handshake
from shoal._util import timeouts
from shoal.weights import Description, Receiver, Sender
from shoal.weights._plan.description import Site
from shoal.weights._transport.choice import Choices


def sockets(status):
    return {one.laddr.port for one in psutil.Process().net_connections("tcp") if one.status == status}


def test_ends_on_one_host_listen_on_no_port():
    before = sockets("LISTEN")
    with Sender(model(1)) as sender, Receiver(model(POISON)) as receiver:
        descriptions = [sender.describe(), receiver.describe()]
        for end in sender, receiver:
            end.connect(descriptions)
        reports = push(sender, receiver)
        assert sockets("LISTEN") <= before
    assert [report.transports for report in reports] == [{"shared_memory": "the ends are on one host"}] * 2


def test_each_pair_has_its_own_transport_and_connections_last_until_close():
    before, threads = sockets("ESTABLISHED") | sockets("LISTEN"), set(threading.enumerate())
    given, taken = model(1), [model(POISON) for _ in range(3)]
    ends = join(Sender(given), *map(Receiver, taken), hosts=[0, 0, 1, 2])
    reports = push(*ends)
    assert [sorted(report.transports) for report in reports] == [
        ["shared_memory", "tcp"],
        ["shared_memory"],
        ["tcp"],
        ["tcp"],
    ]
    connected = sockets("ESTABLISHED") - before
    for version in 2, 3:
        fill(given, version)
        push(*ends)
        assert list(map(version_of, taken)) == [version] * 3
    assert sockets("ESTABLISHED") - before == connected != set()
    for end in ends:
        end.close()
    while (sockets("ESTABLISHED") | sockets("LISTEN")) - before or set(threading.enumerate()) - threads:
        time.sleep(0.01)


@pytest.mark.parametrize(("default", "used"), [(b"bbr", {b"cubic", b"reno"}), (b"reno", {b"reno"})])
def test_connections_replace_bbr_and_no_other_congestion_control(monkeypatch, default, used):
    option, ready, copies = (socket.IPPROTO_TCP, socket.TCP_CONGESTION), handshake._ready, []
    with socket.socket() as probe:
        try:
            probe.setsockopt(*option, default)
        except OSError:
            pytest.skip(f"this user cannot choose {default.decode()}")

    def with_default(peer):
        peer.setsockopt(*option, default)
        copies.append(socket.fromfd(peer.fileno(), peer.family, peer.type))
        return ready(peer)

    monkeypatch.setattr(handshake, "_ready", with_default)
    with Sender(model(1)) as sender, Receiver(model(POISON)) as receiver:
        push(*join(sender, receiver, hosts=[0, 1]))
        with copies[0] as one, copies[1] as other:
            assert {end.getsockopt(*option, 16).rstrip(b"\0") for end in (one, other)} <= used


def test_a_description_travels_as_text():
    given, taken = model(1, "ab", (2, 3), "float32"), model(POISON, "ab", (2, 3), "float32")
    ends = Sender(given), Receiver(taken), Receiver()
    descriptions = list(map(described, ends, range(3)))
    assert [
        Description.from_text(json.loads(json.dumps(one.to_text()))) for one in descriptions
    ] == descriptions
    assert [one.tensors() for one in descriptions] == [dict.fromkeys("ab", ("float32", (2, 3)))] * 2 + [{}]
    assert descriptions[0].site.secret not in repr(descriptions[0])
    for text in "", "[]", "{}", descriptions[0].to_text()[:-9]:
        with pytest.raises(ValueError, match=r"not what Description.to_text"):
            Description.from_text(text)
    with pytest.raises(shoal.Error, match="another version of Shoal"):
        Description.from_text(json.dumps({"label": "it", "format": 99}))


@pytest.mark.parametrize("late", [0, 1], ids=["sender", "receiver"])
def test_an_end_may_push_before_the_other_has_connected(late):
    taken = model(POISON)
    ends = Sender(model(1)), Receiver(taken)
    descriptions = list(map(described, ends, range(2)))

    def run(index):
        time.sleep(0.4 * (index == late))
        ends[index].connect(descriptions)
        return push(ends[index])[0].version

    assert together(lambda: run(0), lambda: run(1)) == [1, 1]
    assert version_of(taken) == 1


@pytest.mark.parametrize("pushes", [0, 1], ids=["at first", "later"])
@pytest.mark.parametrize("gone", [0, 1], ids=["sender", "receiver"])
def test_an_end_that_has_gone_is_named_with_no_time_out(monkeypatch, gone, pushes):
    monkeypatch.setattr(timeouts, "FIRST_CONTACT", 0.3 if pushes == 0 else 60)
    ends = join(Sender(model(1)), Receiver(model(POISON)), hosts=[0, 1])
    for _ in range(pushes):
        push(*ends)
    ends[gone].close()
    with pytest.raises(shoal.Error, match=f"the {['sender', 'receiver'][gone]} on .*(ended|closed)"):
        ends[1].receive() if gone == 0 else ends[0].send()
    assert gone or ends[1].complete


def test_close_ends_connections_though_an_error_still_holds_the_end():
    sender, receiver = join(Sender(model(1)), Receiver(model(POISON)), hosts=[0, 1])
    errors = together(lambda: sender.send({}), receiver.receive)
    receiver.close()
    with pytest.raises(shoal.Error, match="ended, or closed its end"):
        sender.send()
    assert all(error.__traceback__ for error in errors)


def chain(size):
    """A sender, a receiver that forwards, the one that it forwards to, and one of another layout."""
    given = model(1, "abcd", size)
    taken = [model(POISON, names, size) for names in ("abcd", "abcd", "a")]
    ends = [Sender(given), *map(Receiver, taken)]
    return ends, list(map(described, ends, range(4))), taken


def after(seconds, function, *args, **options):
    return lambda: time.sleep(seconds) or function(*args, **options)


def test_a_host_that_its_upstream_reaches_late_is_fed_once():
    ends, descriptions, taken = chain(1 << 20)
    for end in ends[0], *ends[2:]:
        end.connect(descriptions)

    def late():
        ends[1].connect(descriptions)
        return after(0.3, ends[1].receive)()  # by when it has been dialled

    reports = together(ends[0].send, after(0.1, late), ends[2].receive, ends[3].receive)
    assert [report.version for report in reports] == [1] * 4
    assert list(map(version_of, taken)) == [1] * 3


def test_the_sender_takes_over_from_a_host_that_left_before_the_start():
    ends, descriptions, taken = chain(1000)
    for end in ends:
        end.connect(descriptions)
    outcomes = together(
        ends[0].send, lambda: ends[1].receive(timeout=0.2), ends[2].receive, after(0.5, ends[3].receive)
    )
    assert [isinstance(outcome, shoal.Error) for outcome in outcomes] == [True, True, False, False]
    assert list(map(version_of, taken)) == [POISON, 1, 1]


def test_a_host_that_waits_for_its_upstream_sees_the_sender_give_up():
    ends, descriptions, _ = chain(1000)
    for end in ends:
        end.connect(descriptions)
    errors = together(lambda: ends[0].send(timeout=0.2), ends[2].receive)
    assert all("waited 0.2 s" in str(error) for error in errors), errors


def test_a_refusal_reaches_a_receiver_that_dials_later():
    given = model(1)
    sender, receiver = join(Sender(given), Receiver(model(POISON)), hosts=[0, 1])
    with pytest.raises(shoal.Error, match="now missing"):
        sender.send({})
    with pytest.raises(shoal.Error, match=r"did not join the push: .*now missing"):
        receiver.receive()
    assert {report.version for report in push(sender, receiver)} == {1}


def test_a_sender_gives_up_when_it_is_told_to():
    sender, _receiver = join(Sender(model(1)), Receiver(model(POISON)), hosts=[0, 1])
    with pytest.raises(shoal.Error, match="failed while waiting for the receiver"):
        sender.send(give_up_if=lambda: True)


def test_a_receiver_without_the_senders_secret_gets_nothing():
    taken = model(POISON)
    with Sender(model(1)) as sender, Receiver(taken) as receiver:
        ours, theirs = described(sender, 0), described(receiver, 1)
        sender.connect([ours, theirs])
        receiver.connect([dataclasses.replace(ours, site=ours.site._replace(secret="00")), theirs])
        with pytest.raises(shoal.Unreachable, match="secret"):
            receiver.receive()
    assert version_of(taken) == POISON


def test_mistakes_in_forcing_a_transport_are_explained():
    with pytest.raises(ValueError, match=r"one of 'shared_memory'.*not 'udp'"):
        Sender(model(1), transport="udp")
    with pytest.raises(ValueError, match=r"asks for transport='.*' and .* asks for transport="):
        join(Sender(model(1), transport="tcp"), Receiver(model(1), transport="shared_memory"))
    with pytest.raises(shoal.Error, match=r"'shared_memory' cannot join .* on two hosts"):
        join(Sender(model(1), transport="shared_memory"), Receiver(model(1)), hosts=[0, 1])


@pytest.mark.parametrize("seed", range(40))
def test_a_lane_leaves_its_source_once_and_reaches_every_host_once(seed):
    rng = random.Random(seed)

    def ends(is_sender, most):
        hosts = [str(rng.randrange(6)) for _ in range(rng.randint(1, most))]
        return [
            Description("", is_sender, None, False, False, (0, 0, 0), None, 0, site=Site(host))
            for host in hosts
        ]

    senders, receivers = ends(True, 5), ends(False, 12)
    layouts = [rng.randrange(2) for _ in receivers]
    choices = Choices(senders, receivers, layouts)
    for source, sender in enumerate(senders):
        for layout in set(layouts):
            remote = [
                rank
                for rank, end in enumerate(receivers)
                if layouts[rank] == layout and end.site != sender.site
            ]
            firsts = {receivers[rank].site: rank for rank in reversed(remote)}.values()
            reached = [rank for rank in firsts if not choices.hop(source, rank).is_forwarded]
            assert len(reached) == min(len(firsts), 1)
            while reached and choices.hop(source, reached[-1]).is_passed_on:
                _, after = choices.neighbours(reached[-1])
                assert choices.neighbours(after)[0] == reached[-1]
                assert choices.hop(source, after).is_forwarded
                reached.append(after)
            assert sorted(reached) == sorted(firsts)
