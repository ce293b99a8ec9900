"""TLS on the weights' own connections, and how they go without."""

import dataclasses

import pytest
from faulty_link import changed, forwarding, replayed
from local_ends import described, join, push, together
from weight_values import POISON, fill, model, version_of

import shoal
from shoal.weights import Receiver, Sender
from shoal.weights._plan.description import Abilities
from shoal.weights._transport.choice import Choices


@pytest.mark.parametrize("fault", [changed, replayed])
def test_a_spoilt_record_fails_the_push_and_the_next_one_mends_the_link(fault):
    given, taken = (model(version, "a", 1 << 20, "float32") for version in (1, POISON))
    with forwarding("weights") as forwarders, Sender(given) as sender, Receiver(taken) as receiver:
        push(*join(sender, receiver, hosts=[0, 1]))
        fill(given, 2)
        forwarders[0].spoil(fault, "caller", least_bytes=16_000)
        of_sender, of_receiver = together(sender.send, receiver.receive)
        assert isinstance(of_sender, shoal.Error)
        assert "a message on the link was changed or replayed" in str(of_receiver)
        assert (receiver.version, receiver.complete) == (1, False)
        push(sender, receiver)
        assert version_of(taken) == 2


def test_every_end_must_agree_to_go_without(monkeypatch):
    with Sender(model(1), encrypt=False) as sender, Receiver(model(POISON)) as receiver:
        descriptions = [described(sender, 0), described(receiver, 1)]
        for end in sender, receiver:
            with pytest.raises(ValueError, match=r"the sender .* has encrypt=False, and the receiver"):
                end.connect(descriptions)
        monkeypatch.setenv("SHOAL_ENCRYPT_WEIGHTS", "0")
        with Receiver(taken := model(POISON)) as willing:
            push(*join(sender, willing, hosts=[0, 1]))
        assert version_of(taken) == 1


@pytest.mark.parametrize(("encrypt", "chosen"), [(None, "nccl"), (True, "tcp")])
def test_asking_for_it_rules_out_a_transport_that_has_none(encrypt, chosen):
    with Sender(model(1), encrypt=encrypt) as sender, Receiver(model(POISON)) as receiver:
        ends = [
            dataclasses.replace(described(end, host), abilities=Abilities(("nccl",), 0, f"GPU {host}"))
            for host, end in enumerate([sender, receiver])
        ]
    assert Choices(ends[:1], ends[1:], [0]).between(*ends).name == chosen
    if encrypt:
        with pytest.raises(shoal.Error, match="has encrypt=True, and nccl does not encrypt"):
            Choices(ends[:1], [dataclasses.replace(ends[1], transport="nccl")], [0])


def test_only_a_plain_no_turns_it_off(monkeypatch):
    with pytest.raises(TypeError, match="encrypt is True, False or None; not ''"):
        Sender(model(1), encrypt="")
    monkeypatch.setenv("SHOAL_ENCRYPT_WEIGHTS", "off")
    with pytest.raises(ValueError, match="SHOAL_ENCRYPT_WEIGHTS is 0 or 1, not 'off'"):
        Receiver()
