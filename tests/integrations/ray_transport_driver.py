"""A Ray driver that runs each case named on its input. Actors start slowly, so the cases share them."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback

import psutil
import pytest
import ray
import torch

import shoal
from shoal import weights
from shoal.integrations import ray_transport

ray_transport.register()

MIB = 2**20


@ray.remote(num_cpus=0, resources={"near": 0.01})
class Actor:
    def __init__(self):
        ray_transport.register()  # Ray does not do it again after a restart

    def run(self, function, *args):
        return function(*args)

    def keep(self, value):
        self.kept = value

    def run_on_kept(self, function):
        return function(self.kept)

    @ray.method(tensor_transport="shoal")
    def give(self, function, *args):
        return function(*args)


def run(actor, function, *args):
    return ray.get(actor.run.remote(function, *args))


def filled(value, size=4 * MIB):
    return torch.full([size], value, dtype=torch.uint8)


def values_in(tensor):
    return list({int(tensor.min()), int(tensor.max())})


def assorted():
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, [3 * MIB], dtype=torch.uint8, generator=generator)
    names = "uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    dtypes = [getattr(torch, name) for name in [*names.split(), "float8_e4m3fn", "float8_e5m2"]]
    grid = torch.arange(24.0).view(2, 3, 4)
    return [
        *(noise[:size].view(dtype) for dtype in dtypes for size in (48, 3 * MIB)),
        noise > 127,
        torch.tensor(2.5),
        torch.empty(0, 3),
        grid,
        grid.detach(),
        grid.permute(2, 0, 1),
        grid[:, 1, ::2],
        torch.ones(1).expand(5, 7),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(3, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(2)),
    ]


def bits_of(tensor):
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8)


def expect_assorted(tensors):
    for got, wanted in zip(tensors, assorted(), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert torch.equal(bits_of(got), bits_of(wanted)), (got.dtype, got.shape)


def holdings():
    """Descriptors of shared memory and of the transport's sockets, mappings, threads and results."""
    from ray.experimental.rdt.util import get_tensor_transport_manager

    from shoal.integrations.ray_transport import _server

    server = get_tensor_transport_manager("SHOAL")._server
    files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        return (
            sum("memfd:shoal" in line for line in [*files, *maps]),
            sum(one.fileno() >= 0 for one in list(_server._sockets)) - bool(server),
            sum(thread.name == "shoal-send" for thread in threading.enumerate()),
            len(server.results) if server else 0,
        )


def wait_until_clean(*actors):
    while any(any(run(actor, holdings)) for actor in actors):
        time.sleep(0.02)


def die_at(end, method):
    setattr(end, method, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))


def dtypes_and_shapes():
    run(reader, expect_assorted, giver.give.remote(assorted))


def results_with_little_or_nothing():
    assert run(reader, lambda value: value, giver.give.remote(lambda: {"a": 1})) == {"a": 1}
    assert run(reader, lambda value: value.shape, giver.give.remote(torch.empty, 0, 2)) == (0, 2)
    nested = giver.give.remote(lambda: {"step": 3, "rows": [torch.arange(2)]})
    assert run(reader, lambda value: (value["step"], value["rows"][0].tolist()), nested) == (3, [0, 1])


def several_readers_get_copies():
    result = giver.give.remote(filled, 7)
    readers = [reader, mortal_giver, mortal_reader] * 3
    changed = [actor.run.remote(lambda tensor: values_in(tensor.add_(1)), result) for actor in readers]
    assert ray.get(changed) == [[8]] * len(readers)
    assert values_in(ray.get(result)) == [7]


def actors_read_from_each_other():
    one, other = giver.give.remote(filled, 1), reader.give.remote(filled, 2)
    assert ray.get([reader.run.remote(values_in, one), giver.run.remote(values_in, other)]) == [[1], [2]]


def the_driver_puts_and_gets():
    assert run(reader, values_in, ray.put(filled(5), _tensor_transport="shoal")) == [5]
    result, target = giver.give.remote(filled, 6), filled(0)
    ray.experimental.set_target_for_ref(result, [target])
    assert ray.get(result) is target
    assert values_in(target) == [6]


def a_kept_view_is_not_overwritten():
    ray.get(reader.keep.remote(giver.give.remote(filled, 1)))
    ray.get(reader.run_on_kept.remote(lambda tensor: setattr(sys, "view", tensor[5:])))
    ray.get(reader.keep.remote(None))
    for value in range(2, 6):
        assert run(reader, values_in, giver.give.remote(filled, value)) == [value]
    assert run(reader, lambda: values_in(vars(sys).pop("view"))) == [1]


def what_cannot_be_sent_is_an_error():
    with pytest.raises(Exception, match="not a dense tensor"):
        run(reader, len, giver.give.remote(lambda: torch.eye(3).to_sparse()))
    with pytest.raises(Exception, match="on device meta"):
        run(reader, len, giver.give.remote(lambda: [torch.ones(1), torch.ones(1, device="meta")]))
    with pytest.raises(ZeroDivisionError):
        run(reader, len, giver.give.remote(lambda: 1 / 0))


def another_host_is_an_error():
    with pytest.raises(shoal.Error, match=r"on n1: this is n2, .* works within one host"):
        run(far, values_in, giver.give.remote(filled, 1))
    assert run(far, socket.gethostname) == "n2"


def nothing_leaks():
    def in_use():
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps hundreds of MiB of the tensors that were freed
        return psutil.Process().memory_info().rss

    def resident():
        return [run(actor, in_use) for actor in (giver, reader)]

    before = resident()
    for step in range(40):
        assert run(reader, values_in, giver.give.remote(filled, step, 16 * MIB + step)) == [step]
    wait_until_clean(giver, reader)
    assert all(now - then < 200 * MIB for then, now in zip(before, resident(), strict=True))


def a_stopped_giver_is_an_error():
    def set_patience(seconds):
        from shoal.integrations.ray_transport import _manager

        _manager._PATIENCE, seconds = seconds, _manager._PATIENCE
        return seconds

    process = psutil.Process(run(mortal_giver, os.getpid))
    result = mortal_giver.give.remote(filled, 3)
    assert run(reader, values_in, result) == [3]
    usual = run(reader, set_patience, 0.2)
    process.suspend()
    try:
        while any(psutil.Process(one.id).status() != psutil.STATUS_STOPPED for one in process.threads()):
            time.sleep(0.01)
        with pytest.raises(shoal.WaitTimeout, match=f"pid {process.pid} on n1: it was silent"):
            run(reader, values_in, result)
    finally:
        process.resume()
        run(reader, set_patience, usual)
    assert run(reader, values_in, result) == [3]


def a_dead_reader_spares_the_giver():
    result = giver.give.remote(filled, 4, 32 * MIB)
    run(mortal_reader, die_at, weights.Receiver, "receive")
    with pytest.raises(ray.exceptions.RayActorError):
        run(mortal_reader, values_in, result)
    assert run(reader, values_in, result) == [4]
    del result
    wait_until_clean(giver)


def a_restarted_reader_reads():
    ray.get(mortal_reader.run.options(max_task_retries=-1).remote(os.getpid))
    assert run(mortal_reader, values_in, giver.give.remote(filled, 9)) == [9]


def a_dead_giver_is_an_error():
    def fork():
        if not (child := os.fork()):
            time.sleep(600)
            os._exit(0)
        return child

    pid = run(mortal_giver, os.getpid)
    result = mortal_giver.give.remote(filled, 4)
    run(mortal_giver, fork)  # as a data loader does
    run(mortal_giver, die_at, weights.Sender, "send")
    with pytest.raises(shoal.Error, match=f"cannot read tensors from pid {pid} on n1") as during:
        run(reader, values_in, result)
    assert "silent" not in str(during.value)
    with pytest.raises(shoal.Error, match=f"pid {pid} on n1: it has ended"):
        run(reader, values_in, result)
    wait_until_clean(reader)


if __name__ == "__main__":
    ray.init(log_to_driver=False, _node_ip_address=sys.argv[1])
    giver, reader, mortal_giver = (Actor.remote() for _ in range(3))
    mortal_reader = Actor.options(max_restarts=1).remote()
    far = Actor.options(resources={"far": 1}).remote()
    for case in sys.stdin:
        try:
            globals()[case.strip()]()
            print("passed", flush=True)
        except BaseException:
            traceback.print_exc()
            print("failed", flush=True)
