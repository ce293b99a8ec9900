"""What a push does with an NCCL group, against a stub that behaves as torch's ProcessGroupNCCL does."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tensor_values import poison, values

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

    def __init__(self, rank=1, backends=(("cuda", "nccl"),), message="ends"):
        self._rank, self._backends, self._message = rank, dict(backends), message
        self._device_types = list(map(torch.device, self._backends))
        self.was_aborted = False

    def rank(self):
        return self._rank

    def size(self):
        return 2

    def _get_backend(self, device):
        return SimpleNamespace(
            name=lambda: self._backends[device.type], options=SimpleNamespace(_timeout=TIMEOUT)
        )

    def send(self, tensors, target, tag):
        return Work("ends")

    def recv(self, tensors, source, tag):
        return Work(self._message)

    def abort(self):
        self.was_aborted = True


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
    ("fate", "text"), [("hangs", "form a new group"), ("fails", "remote process exited")]
)
def test_a_lost_peer_is_an_error_before_the_watchdog_would_end_the_process(monkeypatch, fate, text):
    groups = Group(rank=0), Group(message=fate)
    monkeypatch.setattr(process_group, "device_of", lambda group: torch.device("cpu"))
    for group in groups:
        monkeypatch.setitem(dist.distributed_c10d._world.pg_group_ranks, group, {0: 0, 1: 1})
    with (
        ThreadPoolExecutor(1) as elsewhere,
        weights.Sender({"w": values([4])}, group=groups[0]) as sender,
        weights.Receiver({"w": poison([4])}, group=groups[1]) as receiver,
    ):
        descriptions = [sender.describe(), receiver.describe()]
        sender.connect(descriptions)
        receiver.connect(descriptions)
        clock = iter(range(10**6))
        monkeypatch.setattr(
            group_backend, "time", SimpleNamespace(monotonic=lambda: next(clock) / 100, sleep=time.sleep)
        )
        elsewhere.submit(sender.send)
        with pytest.raises(weights.Incomplete, match=text):
            receiver.receive()
        assert (receiver.complete, receiver.version) == (False, 0)
    assert groups[1].was_aborted
    assert next(clock) / 100 < TIMEOUT.total_seconds()
