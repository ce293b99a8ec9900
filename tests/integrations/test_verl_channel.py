"""The framework-free channel under verl's checkpoint engine."""

import asyncio
import dataclasses
import runpy
import sys
import types

import pytest
import torch

import shoal
from shoal.integrations._channel import End, check


@pytest.fixture
def ends():
    with (
        End(sends=True, bucket_bytes=1000, device="cpu") as sender,
        End(sends=False, bucket_bytes=1000, device="cpu") as first,
        End(sends=False, bucket_bytes=1000, device="cpu") as second,
    ):
        for end in sender, first, second:
            end.connect([sender.card, first.card, second.card])
        yield sender, first, second


async def collect(receiver):
    return [pair async for batch in receiver.batches() for pair in batch]


def together(*steps):
    async def gather():
        return await asyncio.gather(*steps, return_exceptions=True)

    return asyncio.run(gather())


def assert_arrives(ends, given, expected):
    sender, *receivers = ends
    total, *received = together(sender.send(given), *map(collect, receivers))
    assert total == sum(tensor.nbytes for tensor in expected.values())
    for pairs in received:
        assert [name for name, _ in pairs] == list(expected)
        torch.testing.assert_close(dict(pairs), expected, rtol=0, atol=0)


def test_each_push_may_have_other_tensors(ends):
    kinds = {
        "scalar": torch.tensor(3.0),
        "odd": torch.tensor([True, False, True]),
        "empty": torch.empty(0, 4),
        "large": torch.randn(50, 33).bfloat16(),
        "exact": torch.randn(512),
        "transposed": torch.arange(12).view(3, 4).T,
        "one strided element": torch.arange(12)[5::12],
        "fp8": torch.randn(9).to(torch.float8_e4m3fn),
        "parameter": torch.nn.Parameter(torch.randn(4)),
    }
    more_than_an_index_holds = {f"{number:0200}": torch.empty(0) for number in range(700)}
    for tensors in kinds, {}, more_than_an_index_holds, {"large": torch.randn(7)}:
        assert_arrives(ends, tensors.items(), tensors)


def test_a_generator_may_be_async_and_reuse_its_buffer(ends):
    async def reusing():
        buffer = torch.empty(100)
        for number in range(9):
            yield str(number), buffer.fill_(number)

    assert_arrives(ends, reusing(), {str(number): torch.full([100], float(number)) for number in range(9)})


def test_a_sender_that_fails_leaves_nobody_waiting(ends):
    sender, *receivers = ends
    pairs = [("whole", torch.zeros(999)), ("wrong", [1.0])]
    own, *others = together(sender.send(pairs), *map(collect, receivers))
    assert "weight 'wrong' must be a whole torch tensor" in str(own)
    assert all(isinstance(error, shoal.Error) for error in others)


def test_a_receiver_that_stops_early_leaves_nobody_waiting(ends):
    async def stop_early(receiver):
        batches = receiver.batches()
        await anext(batches)
        await batches.aclose()

    sender, first, second = ends
    pairs = [(str(number), torch.zeros(250)) for number in range(9)]
    sent, _, received = together(sender.send(pairs), stop_early(first), collect(second))
    assert isinstance(sent, shoal.Error)
    assert isinstance(received, shoal.Error)


def test_ends_that_make_no_channel_are_refused(ends):
    sender, first, second = (end.card for end in ends)
    with pytest.raises(shoal.Error, match="one sender and at least one receiver, not 0 and 2"):
        check([first, second])
    with pytest.raises(shoal.Error, match=r"on 2 hosts or containers \(.*elsewhere"):
        check([sender, dataclasses.replace(first, host="elsewhere")])


@pytest.mark.parametrize("sends", [True, False])
def test_a_cancelled_push_leaves_no_thread_waiting(ends, sends):
    async def cancel():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ends[0].send([]) if sends else collect(ends[1]), 0.3)

    asyncio.run(cancel())  # which joins its threads


@pytest.mark.parametrize("is_async", [False, True])
def test_verls_master_finishes_its_generator_when_a_receiver_is_gone(monkeypatch, is_async):
    registry = types.SimpleNamespace(register=lambda name: lambda engine: engine)
    base = types.SimpleNamespace(CheckpointEngine=object, CheckpointEngineRegistry=registry)
    monkeypatch.setitem(sys.modules, "verl.checkpoint_engine.base", base)
    engine = runpy.run_module("shoal.integrations.verl._engine")["ShoalCheckpointEngine"]
    master, rollout = engine(1000, is_master=True, device="cpu"), engine(1000, device="cpu")
    master.init_process_group([one.prepare()["card"] for one in (master, rollout)])
    rollout.finalize()
    pairs = ((str(number), torch.zeros(250)) for number in range(9))

    async def slowly():
        for pair in pairs:
            yield pair

    with pytest.raises(shoal.Error):
        asyncio.run(master.send_weights(slowly() if is_async else pairs))
    assert not list(pairs)
