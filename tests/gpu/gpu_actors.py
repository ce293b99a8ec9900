"""The actor of the GPU tests."""

import os
import weakref

import pytest
import torch
from stand_in import StandIn

from shoal._serde import cuda

IS_REAL = os.environ.get("SHOAL_TEST_DEVICE") == "cuda"
PATIENCE = 30 if IS_REAL else 100  # seconds for one call, after which the doctor's report is the failure
NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # if the watchdog is to end a process, it does so at once
    "GLOO_SOCKET_IFNAME": "lo",
}

only_on_the_stand_in = pytest.mark.skipif(IS_REAL, reason="it sets or reads the stand-in")

_BUSY_CYCLES = 100_000_000  # about 50 ms


class Worker:
    """Runs the tests' functions, and records which way tensors took."""

    stand_in = None  # one for the process, which may hold several actors

    def __init__(self, *fake_gpus):
        if not (IS_REAL or Worker.stand_in):
            Worker._installed = StandIn(*fake_gpus).installed()
            Worker.stand_in = Worker._installed.__enter__()
        if IS_REAL and torch.cuda.is_available():
            torch.ones(1, device="cuda").item()  # starting CUDA is slow, and no part of any test
        self.reset()
        cuda.say_staged = lambda what, why: self.notices.append(str(why))
        self.open_storages = weakref.WeakSet()
        cuda.open_storage, cuda.export = self._counting(cuda.open_storage, cuda.export)

    def reset(self):
        self.opened, self.exported, self.notices = 0, 0, []
        os.environ.pop("SHOAL_GPU_IPC", None)
        if self.stand_in:
            self.stand_in.reset()

    def forbid_ipc(self):
        os.environ["SHOAL_GPU_IPC"] = "0"

    def route(self):
        """How many handles it has opened, and why it has staged anything."""
        return self.opened, self.notices

    def run(self, function, *args):
        return function(self, *args)

    async def run_async(self, function, *args):
        return function(self, *args)

    def on_rows(self, rows, function):
        return function(self, rows)

    def generate(self, function, *args):
        yield from function(self, *args)

    def copy_slowly(self, targets, sources):
        """On a side stream, so that it is still to come when this returns. All are on the GPU."""

        def copy():
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)

        torch.cuda.synchronize()
        if not IS_REAL:
            self.stand_in.side_stream.append(copy)
            return
        self._in_use = targets, sources
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_BUSY_CYCLES)
            copy()

    def _counting(self, open_storage, export):
        def counted_open(*args):
            self.open_storages.add(storage := open_storage(*args))
            self.opened += 1
            return storage

        def counted_export(tensor):
            self.exported += 1
            return export(tensor)

        return counted_open, counted_export


def run(mesh, function, *args):
    return mesh.all(Worker.run)(function, *args).result(PATIENCE)


def set_stand_in(actor, **settings):
    vars(actor.stand_in).update(settings)


def ipc_use(mesh):
    return mesh.all(Worker.route)().result(PATIENCE)
