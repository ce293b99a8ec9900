"""What a push does with an NCCL group, against a stub that behaves as torch's ProcessGroupNCCL does."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tensor_values import poison, values

from shoal import weights
from shoal._util import timeouts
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
        self.was_aborted = self._is_connected = False

    def rank(self):
        return self._rank

    def size(self):
        return 2

    def _get_backend(self, device):
        return SimpleNamespace(
            name=lambda: self._backends[device.type], options=SimpleNamespace(_timeout=TIMEOUT)
        )

    def send(self, tensors, target, tag):
        self._batch.append("ends")

    def recv(self, tensors, source, tag):
        self._batch.append(self._message)

    def allreduce(self, tensors):
        self._is_connected = True
        return Work("ends")

    def _start_coalescing(self, device):
        assert self._is_connected, "a batch would wait for every rank to join it"
        self._batch = []

    def _end_coalescing(self, device):
        return Work(*self._batch)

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
    name, _ = group_backend.backend_of(Group(backends=backends))
    assert process_group.device_for(name, None) == torch.device(device)


@pytest.mark.parametrize(
    ("fate", "text"), [("hangs", "form a new group"), ("fails", "remote process exited")]
)
def test_a_lost_peer_is_an_error_before_the_watchdog_would_end_the_process(monkeypatch, fate, text):
    groups = Group(rank=0), Group(message=fate)
    monkeypatch.setattr(process_group, "device_for", lambda name, gpu: torch.device("cpu"))
    monkeypatch.setattr(timeouts, "CAUSE_OF_BREAK", 0)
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


def test_the_ends_own_group_has_no_watchdog_and_later_groups_keep_theirs(monkeypatch):
    def nccl(store, rank, size, options):
        seen.append(os.environ.get("TORCH_NCCL_BLOCKING_WAIT"))
        raise dist.DistBackendError("no GPU")

    seen, nccl.Options = [], SimpleNamespace
    monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    with pytest.raises(dist.DistBackendError):
        group_backend.new_group("nccl", dist.HashStore(), "key", 0, 2, "127.0.0.1")
    assert seen == ["1"]
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
