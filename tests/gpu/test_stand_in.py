"""The stand-in is strict where Shoal could go wrong, or the tests that run on it would pass regardless."""

import pytest
import torch
from gpu_actors import IS_REAL
from stand_in import StandIn
from tensor_values import poison, values

from shoal._serde import allocations, cuda

pytestmark = pytest.mark.skipif(IS_REAL, reason="there is a real GPU")


@pytest.fixture(autouse=True)
def stand_in():
    with StandIn(["first", "second"]).installed() as stand_in:
        yield stand_in


def as_others_see(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.tolist()


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        values([4]).to("cuda") + values([4]).to(other)


@pytest.mark.parametrize(
    "copy",
    [
        lambda target, source: target.copy_(source),
        lambda target, source: torch._foreach_copy_([target], [source])[0],
        lambda target, source: source.clone(),
    ],
)
def test_a_copy_is_done_only_when_its_own_process_waits_for_it_or_reads(copy):
    expected = values([4], torch.int64)
    for wait in lambda tensor: torch.cuda.synchronize(), torch.Tensor.cpu:
        target = copy(poison([4], torch.int64).to("cuda"), expected.to("cuda"))
        cuda.View.of(target, cuda.export(target))
        assert as_others_see(target) == [-1] * 4
        wait(target)
        assert as_others_see(target) == expected.tolist()


def test_a_side_stream_is_waited_for_only_by_synchronize(stand_in):
    target = poison([4], torch.int64).to("cuda")
    stand_in.side_stream.append(lambda: target.copy_(torch.arange(4, device="cuda")))
    assert target.tolist() == [-1] * 4
    torch.cuda.synchronize()
    assert as_others_see(target) == [0, 1, 2, 3]


def test_a_freed_address_is_used_again_with_another_handle():
    tensor = torch.empty(4, device="cuda")
    address, handle = tensor.data_ptr(), cuda.export(tensor)
    assert allocations.are_alive(handle.allocations)
    assert tensor.untyped_storage().data_ptr() == address != torch.empty(4, device="cuda").data_ptr()
    del tensor
    tensor = torch.empty(4, device="cuda")
    assert tensor.data_ptr() == address
    assert cuda.export(tensor) != handle
    assert not allocations.are_alive(handle.allocations)


def test_an_alias_keeps_nothing_alive_and_sees_whatever_takes_its_address():
    alias = cuda.alias_of(torch.zeros(4, device="cuda"))
    assert torch.cuda.memory_allocated() == 0
    tensor = torch.ones(4, device="cuda")
    assert alias.tolist() == tensor.tolist()


def test_each_page_of_an_expandable_segment_is_an_allocation(stand_in):
    stand_in.is_expandable = True
    tensor = torch.empty(5 << 19, dtype=torch.uint8, device="cuda")
    handle = cuda.export(tensor)
    assert (handle.is_expandable, len({one.ids for one in handle.allocations})) == (True, 3)


def test_a_process_cannot_open_its_own_handle():
    tensor = torch.empty(4, device="cuda")
    with pytest.raises(RuntimeError, match="invalid device context"):
        cuda.open_storage(cuda.export(tensor), 0)
