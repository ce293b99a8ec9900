"""GPU tensors in calls and pushes. Tests run on a GPU if there is one, and always on the stand-in."""

import time

import cloudpickle
import pytest
import torch
from gpu_actors import Model

import shoal
from shoal import _gpu_values, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def meshes(request, cluster):
    cloudpickle.register_pickle_by_value(request.module)
    made = [cluster.spawn(Model, size, env={"OMP_NUM_THREADS": "1"})(request.param) for size in (1, 2)]
    yield made
    for mesh in made:
        mesh.stop()
    cloudpickle.unregister_pickle_by_value(request.module)


def randomise(actor, seed):
    """On a stream of its own, which the push must wait for."""
    values = torch.randn(600, 600, generator=torch.Generator().manual_seed(seed))
    with torch.cuda.stream(torch.cuda.Stream() if actor.device == "cuda" else None), torch.inference_mode():
        actor.tensors["embed"].copy_(values, non_blocking=True)
    return values.tolist()


def held_half(actor):
    return actor.rows()["embed"].tensor.tolist()


def count_staging(actor):
    """From now on, in `actor.staged`."""
    from shoal import _cuda

    actor.staged = []
    _cuda.say_staged = lambda what, why: actor.staged.append(str(why))


@pytest.mark.parametrize("route", ["ipc", "staged"])
def test_a_push_reshards_and_casts_and_follows_a_reallocation(meshes, route):
    source, target = meshes
    setting = "0" if route == "staged" else "1"
    source.all("run")(lambda actor: __import__("os").environ.update(SHOAL_GPU_IPC=setting))
    source.all("load")(1.0)
    target.all("load")(0.0, torch.bfloat16)
    target.all("run")(count_staging)
    channel = weights.connect(source, "whole", target, "rows")
    for step in range(4):
        if step == 3:
            source.all("load")(2.0)
        values = source.one("run")(randomise, step)
        assert channel.push().result().bytes_moved == 2 * (600 * 600 + 2 * 600)
        expected = torch.tensor(values.result()).bfloat16().chunk(2, 1)
        assert target.all("run")(held_half).result() == [half.tolist() for half in expected]
    staged = target.all("run")(lambda actor: actor.staged).result()
    assert [bool(notices) for notices in staged] == [route == "staged"] * 2
    channel.close()
    source.all("run")(lambda actor: __import__("os").environ.pop("SHOAL_GPU_IPC"))


def test_a_gpu_tensor_is_a_value_and_its_snapshot_is_freed_with_the_message(meshes):
    source, target = meshes

    def send(actor):
        tensor = torch.ones(1024, 512, device=actor.device)
        whole = target.all("run")(lambda _, given: (given.add_(1).sum().item(), given.device.type), tensor)
        halves = target.all("run")(lambda _, given: given.sum().item(), shoal.rows(tensor))
        tensor.zero_()
        return len(_gpu_values._snapshots), whole.result(), halves.result()

    device = source.one("run")(lambda actor: actor.device).result()
    lent, whole, halves = source.one("run")(send).result()
    assert lent > 0
    assert (whole, halves) == ([(2.0 * 2**19, device)] * 2, [2.0**18] * 2)

    made = source.one("run")(lambda actor: torch.full((1 << 20,), 3.0, device=actor.device))
    for _ in range(2):
        read = target.all("run")(lambda _, given: given.mul_(2).max().item(), shoal.after(made))
        assert read.result() == [6.0, 6.0]
    del made, read
    while source.one("run")(lambda _: len(_gpu_values._snapshots)).result():
        time.sleep(0.02)


def test_a_reader_that_cannot_reach_the_memory_is_told_what_to_do(cluster):
    source = cluster.spawn(Model)("cpu")
    target = cluster.spawn(Model, env={"OUT_OF_REACH": "1"})("cpu")
    made = source.one("run")(lambda _: torch.ones(1 << 20))
    with pytest.raises(shoal.Error, match=r"(?s)no peer access.*SHOAL_GPU_IPC=0"):
        target.one("run")(lambda _, given: None, shoal.after(made)).result()


@needs_gpu
def test_a_loader_gets_gpu_tensors_from_another_process(cluster):
    def make(actor, is_sender):
        actor.load(5.0)
        actor.end = weights.Sender(actor.whole) if is_sender else weights.Receiver(device="cuda")
        return actor.end.describe()

    def push(actor):
        if isinstance(actor.end, weights.Sender):
            return actor.end.send().bytes_moved
        return {name: (tensor.is_cuda, tensor.min().item()) for name, tensor in actor.end.tensors()}

    pair = cluster.spawn(Model, 2)("cuda")
    descriptions = pair.all("run")(make, shoal.each([True, False])).result()
    pair.all("run")(lambda actor: actor.end.connect(descriptions))
    assert pair.all("run")(push).result() == [0, dict.fromkeys(["embed", "head", "bias"], (True, 5.0))]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_nccl_carries_a_dense_push_and_a_delta(cluster):
    def push_twice(actor):
        import torch.distributed as dist

        dist.init_process_group("nccl")
        actor.load(float(is_sender := dist.get_rank() == 0))
        options = {"delta": True} if is_sender else {}
        end = (weights.Sender if is_sender else weights.Receiver)(
            actor.whole, group=dist.group.WORLD, **options
        )
        descriptions = [None, None]
        dist.all_gather_object(descriptions, end.describe())
        end.connect(descriptions)
        for step in range(2):
            if is_sender:
                actor.tensors["embed"][step, 0] = 7
            report = end.send() if is_sender else end.receive()
        return actor.tensors["embed"][:3, 0].tolist(), report.bytes_moved < 1000

    assert cluster.spawn(Model, 2, gpus=1)("cuda").all("run")(push_twice).result() == [([7, 7, 1], True)] * 2
