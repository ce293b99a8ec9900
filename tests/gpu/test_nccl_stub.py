"""What a push does with an NCCL group, against a stub that behaves as torch's ProcessGroupNCCL does."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tensor_values import poison, values

import shoal
from shoal import weights
from shoal.weights._transport import group_backend, process_group

TIMEOUT = timedelta(seconds=1)


class Work:
    """Its wait() returns at once, whether or not the data has come."""

    def __init__(self, fate):
        self.fate = fate

    def is_completed(self):
        return self.fate != "hangs"

    def wait(self):
        if self.fate == "fails":
            raise dist.DistBackendError("remote process exited")


class Group:
    """One of two ranks."""

    def __init__(self, rank=1, backends=(("cuda", "nccl"),), vote="ends", message="ends"):
        self._rank, self._backends, self._vote, self._message = rank, dict(backends), vote, message
        self._device_types = list(map(torch.device, self._backends))
        self.aborted_at = None

    def rank(self):
        return self._rank

    def size(self):
        return 2

    def _get_backend(self, device):
        return SimpleNamespace(
            name=lambda: self._backends[device.type], options=SimpleNamespace(_timeout=TIMEOUT)
        )

    def allreduce(self, tensors, options):
        return Work(self._vote)

    def recv(self, tensors, source, tag):
        return Work(self._message)

    def abort(self):
        self.aborted_at = time.monotonic()


@pytest.mark.parametrize(
    ("backends", "device"),
    [
        ({"cuda": "nccl"}, "cuda:3"),
        ({"cpu": "gloo", "cuda": "nccl"}, "cuda:3"),
        ({"cpu": "gloo", "cuda": "gloo"}, "cpu"),
        ({"cpu": "gloo"}, "cpu"),
    ],
)
def test_messages_lie_where_the_groups_backends_can_carry_them(monkeypatch, backends, device):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert group_backend.device_of(Group(backends=backends)) == torch.device(device)


@pytest.mark.parametrize(
    ("fates", "error", "text", "is_complete"),
    [
        ({"vote": "hangs"}, shoal.WaitTimeout, "form a new group", True),
        ({"message": "hangs"}, weights.Incomplete, "form a new group", False),
        ({"message": "fails"}, weights.Incomplete, "remote process exited", False),
    ],
)
def test_a_lost_peer_is_an_error_before_the_watchdog_would_end_the_process(
    monkeypatch, fates, error, text, is_complete
):
    group = Group(**fates)
    monkeypatch.setattr(process_group, "device_of", lambda group: torch.device("cpu"))
    monkeypatch.setitem(dist.distributed_c10d._world.pg_group_ranks, group, {0: 0, 1: 1})
    with (
        weights.Sender({"w": values([4])}, group=Group(rank=0)) as sender,
        weights.Receiver({"w": poison([4])}, group=group) as receiver,
    ):
        receiver.connect([sender.describe(), receiver.describe()])
        clock = iter(range(10**6))
        monkeypatch.setattr(time, "monotonic", lambda: next(clock) / 100)
        with pytest.raises(error, match=text):
            receiver.receive()
        assert (receiver.complete, receiver.version) == (is_complete, 0)
    assert group.aborted_at < TIMEOUT.total_seconds()
