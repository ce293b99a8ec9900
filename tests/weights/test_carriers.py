"""What is particular to NCCL, gloo and NIXL: the choice, the groups, relays and torch's deltas."""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from local_ends import described, join, push, together
from tensor_values import check, poison, values

import shoal
from shoal import weights
from shoal._util import timeouts
from shoal.weights._plan.description import Abilities, Description, Site
from shoal.weights._transport import abilities, buckets, group_backend, process_group
from shoal.weights._transport.choice import Choices
from shoal.weights._transport.delta import WORDS, apply_delta, make_delta

NCCL, RDMA = ("gloo", "nccl"), ("gloo", "nixl", "rdma")


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield stack.enter_context


def choices_of(senders, receivers, transport=None, **more):
    """Each end is its host, its GPU or None, what it has, and perhaps its process."""
    with weights.Sender({"w": torch.ones(2)}) as model:
        alike = described(model)

    def describe(number, host, gpu, has, pid=None):
        return replace(
            alike,
            label=f"end {number}",
            address=(pid or 100 + number, number, 0),
            site=Site(host),
            transport=transport,
            abilities=Abilities(has, gpu, f"{host} {gpu}", **more),
        )

    ends = [describe(number, *end) for number, end in enumerate([*senders, *receivers])]
    assert [Description.from_text(end.to_text()) for end in ends] == ends
    givers, takers = ends[: len(senders)], ends[len(senders) :]
    choices = Choices(givers, takers, [0] * len(takers))
    return choices, [[choices.between(giver, taker).name for taker in takers] for giver in givers]


@pytest.mark.parametrize(
    ("sender", "receivers", "names"),
    [
        (("a", 0, NCCL), [("a", 1, NCCL)], ["shared_memory"]),
        (("a", 0, NCCL), [("a", 0, NCCL), ("b", 0, NCCL)], ["shared_memory", "nccl"]),
        (("a", 0, NCCL), [("b", 0, NCCL), ("b", None, ("gloo",))], ["tcp", "tcp"]),
        (("a", 0, NCCL), [("b", 0, NCCL), ("b", 0, NCCL)], ["tcp", "tcp"]),
        (("a", None, RDMA), [("a", None, ()), ("b", None, RDMA)], ["shared_memory", "nixl"]),
        (("a", None, RDMA), [("b", None, ("gloo", "nixl"))], ["tcp"]),
        (("a", None, RDMA), [("b", None, ("gloo", "rdma"))], ["tcp"]),
        (("a", 0, NCCL + RDMA), [("b", 0, NCCL + RDMA)], ["nccl"]),
    ],
)
def test_the_choice_follows_from_what_the_ends_have(sender, receivers, names):
    assert choices_of([sender], receivers)[1] == [names]


def test_no_group_has_two_ranks_on_one_gpu():
    places = [(host, gpu, NCCL) for host in "ab" for gpu in (0, 1)]
    colocated, names = choices_of(places, places)
    assert [colocated.topology.groups_of(end) for end in (0, 4)] == [{0: [0, 1, 6, 7]}, {1: [2, 3, 4, 5]}]
    assert names[0] == names[1] == names[2][::-1] == ["shared_memory"] * 2 + ["nccl"] * 2
    assert choices_of(places[:2], places[2:])[0].topology.groups_of(0) == {0: [0, 1, 2, 3]}


def test_where_nccl_cannot_serve_the_reason_is_given():
    places = [(host, 0, NCCL, 1) for host in "ab"]
    choices, names = choices_of(places, places)
    assert names == [["shared_memory", "tcp"], ["tcp", "shared_memory"]]
    assert choices._afar.why.endswith("NCCL cannot be used: end 0 and end 2 share a process")
    with pytest.raises(shoal.Error, match="end 0 and end 1 share a GPU"):
        choices_of([("a", 0, NCCL)], [("a", 0, NCCL)], "nccl")
    with pytest.raises(shoal.Error, match="end 0 pushes a snapshot"):
        choices_of([("a", 0, NCCL)], [("b", 0, NCCL)], "nccl", is_in_background=True)
    with pytest.raises(shoal.Error, match="end 1 lacks a GPU"):
        choices_of([("a", 0, NCCL)], [("b", None, ("gloo",))], "nccl")


def test_ends_with_different_releases_of_nccl_do_without_it(keep, monkeypatch):
    def on_a_gpu(end, host, release):
        monkeypatch.setattr("torch.cuda.nccl.version", lambda: release)
        return replace(described(end, host), abilities=abilities.abilities_of(ord(host), None))

    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu))
    ends = keep(weights.Sender({"w": values([4])})), keep(weights.Receiver({"w": poison([4])}))
    descriptions = [on_a_gpu(ends[0], "a", (2, 27, 3)), on_a_gpu(ends[1], "b", (2, 27, 5))]
    for end in ends:
        end.connect(descriptions)
    why = push(*ends)[1].transports["tcp"]
    assert "has NCCL 2.27.3 and the receiver" in why
    assert why.endswith("has NCCL 2.27.5")


@pytest.mark.parametrize("fate", ["hangs", "fails"])
def test_a_group_that_cannot_form_writes_nothing_and_the_next_push_is_whole(keep, monkeypatch, fate):
    def open_as_nccl_might(groups, group):
        if fate == "hangs":
            is_over.wait()
        raise torch.distributed.DistBackendError("NCCL error, at length. " * 100)

    source, target, is_over = {"w": values([8])}, {"w": torch.zeros(8)}, threading.Event()
    sender, receiver = join(keep(weights.Sender(source, transport="gloo")), keep(weights.Receiver(target)))
    with monkeypatch.context() as patch:
        patch.setattr(process_group.OwnGroups, "_open", open_as_nccl_might)
        patch.setattr(process_group, "timeouts", SimpleNamespace(GROUP_FORMING=0.1, GROUP_ABORT=0))
        patch.setattr(timeouts, "CAUSE_OF_BREAK", 0.1)
        errors = together(sender.send, receiver.receive)
    is_over.set()
    assert all('transport="tcp"' in str(error) for error in errors), errors
    assert (receiver.complete, receiver.version, target["w"].any()) == (True, 0, False)
    push(sender, receiver)
    check(target["w"], source["w"], "cpu")


def test_a_missing_nixl_is_named_at_once(keep, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    sender = keep(weights.Sender({"w": values([4])}, transport="nixl"))
    with pytest.raises(shoal.Error, match=r"the sender on .* lacks NIXL; install shoal\[nixl\]"):
        join(sender, keep(weights.Receiver({"w": poison([4])})))


@pytest.mark.parametrize("count", [1, 4])
def test_a_source_sends_each_byte_once_and_its_group_lasts(keep, monkeypatch, count):
    monkeypatch.setattr(buckets, "staging_bytes", 40_000)
    source, targets = {"w": poison([25_000])}, [{"w": poison([25_000])} for _ in range(count)]
    ends = [weights.Sender(source, transport="gloo"), weights.Sender({}), *map(weights.Receiver, targets)]
    join(*map(keep, ends))
    new_group = keep(mock.patch.object(group_backend, "new_group", wraps=group_backend.new_group))
    sent, start = [0] * (1 + count), group_backend.start

    def counting(group, operations):
        sent[group.rank()] += sum(data.nbytes for verb, data, _ in operations if verb.__name__ == "send")
        return start(group, operations)

    monkeypatch.setattr(group_backend, "start", counting)
    for version in 1, 2:
        source["w"].copy_(values([25_000], torch.float32, version))
        reports = push(*ends)
        for target in targets:
            check(target["w"], source["w"], "cpu")
        assert sent == [version * 100_000] * count + [0]
    assert [report.bytes_moved for report in reports] == [100_000, 0] + [100_000] * count
    assert reports[-1].transports == {"gloo": "it was asked for"}
    assert new_group.call_count == 1 + count  # the sender that holds nothing is in no group


def test_a_replaced_end_joins_a_new_group(keep):
    source = {"w": values([8])}
    sender = keep(weights.Sender(source, transport="gloo"))
    for _ in range(2):
        with weights.Receiver(target := {"w": poison([8])}) as receiver:
            push(*join(sender, receiver))
        check(target["w"], source["w"], "cpu")


def written_parts(file):
    """Of a sparse one."""
    end = 0
    with suppress(OSError):  # past the last
        while True:
            start = os.lseek(file, end, os.SEEK_DATA)
            end = os.lseek(file, start, os.SEEK_HOLE)
            yield os.pread(file, end - start, start)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    item_size=st.sampled_from(list(WORDS)),
    runs=st.lists(
        st.tuples(st.integers(0, 9) | st.sampled_from([255, 256, 65535, 65536, 65537]), st.integers(1, 40)),
        max_size=3,
    ),
    tail=st.integers(1, 70),
)
@example(item_size=1, runs=[(2 * 65536 - 1, 1), (2 * 65536, 2)], tail=1)
@example(item_size=2, runs=[(0, 4)], tail=4)  # as large as the array
@example(item_size=2, runs=[(0, 4)], tail=5)
def test_torchs_deltas_are_the_cores(item_size, runs, tail):
    """Each run is of unchanged elements, and then changed ones. The core's delta is found in its ring."""
    changes = torch.tensor([bit for same, new in runs for bit in [0] * same + [1] * new] + [0] * tail)
    held = values(changes.shape, WORDS[item_size])
    before = held.view(torch.uint8).clone()
    with (
        mock.patch("shoal.weights._transport.native.ring_bytes", 16 << 20),  # so that it is one segment
        weights.Sender({"w": held}, delta=True) as sender,
        weights.Receiver({"w": poison(held.shape, held.dtype)}) as receiver,
    ):
        push(*join(sender, receiver))
        held += changes.to(held.dtype)
        moved = push(sender, receiver)[1].bytes_moved
        delta = make_delta(before, held.view(torch.uint8), item_size)
        if delta is None:
            assert moved == held.nbytes
            return
        assert moved == len(delta) < held.nbytes
        assert any(delta.numpy().tobytes() in part for part in written_parts(sender._memory.address()[1]))
    apply_delta(before, delta, item_size)
    check(before, held.view(torch.uint8), "cpu")


def test_a_delta_that_does_not_fit_is_refused():
    with pytest.raises(shoal.Error, match="reaches past"):
        apply_delta(torch.zeros(4, dtype=torch.uint8), torch.tensor([4, 0, 9], dtype=torch.uint8), 1)
