"""Masks are only text until CUDA starts, so none of this needs a GPU."""

import os
import subprocess
from pathlib import Path

import pytest
from prelude import Actor
from probes import ask, variables

import shoal
from shoal._engines.hosts.gpus import gpus_of
from shoal._util.variable_names import CUDA, HIP, ROCR

UUIDS = [f"GPU-{digit * 8}-1111-2222-3333-444455556666" for digit in "abcd"]
MIGS = [f"MIG-{UUIDS[0]}/{instance}/0" for instance in range(4)]

on_any_vendor = pytest.mark.skipif(
    os.path.exists("/proc/driver/nvidia"), reason="AMD's masks mean nothing here"
)


def seen(mesh):
    """By rank: its mask, the GPU at its LOCAL_RANK, and its own GPUs."""

    def look():
        mask = os.environ[CUDA].split(",")
        return mask, mask[int(os.environ["LOCAL_RANK"])], list(shoal.context().gpus)

    return ask(mesh, look)


def gpus(mesh):
    return ["".join(own) for own in ask(mesh, lambda: shoal.context().gpus)]


@pytest.fixture
def four(monkeypatch):
    monkeypatch.setenv(CUDA, "4,5,6,7")


@pytest.mark.parametrize("mask", [list("4567"), list("1245"), UUIDS, MIGS])
def test_workers_stay_inside_an_inherited_mask(spawn, monkeypatch, mask):
    monkeypatch.setenv(CUDA, ",".join(mask))
    assert seen(spawn(2, gpus=2)) == [(own, own[0], own) for own in (mask[:2], mask[2:])]


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_an_empty_mask_has_no_gpus(spawn, monkeypatch, mask):
    monkeypatch.setenv(CUDA, mask)
    with pytest.raises(shoal.PlacementError, match=rf"needs 1 x 1 GPUs, but \S+ has 0 in {CUDA}"):
        spawn(gpus=1)


@on_any_vendor
@pytest.mark.parametrize(
    ("inherited", "second_ranks"),
    [
        ({CUDA: "4,5", HIP: "4,5", ROCR: "4,5"}, ("5", "5", None)),
        ({CUDA: "0,1", HIP: "0,1", ROCR: "4,5"}, (None, None, "5")),
        ({HIP: "3,1", ROCR: "4,5,6,7"}, (None, None, "5")),
        ({ROCR: "4,5"}, (None, None, "5")),
        ({HIP: "4,5"}, (None, "5", None)),
    ],
)
def test_masks_together_are_one_set_and_never_filter_twice(spawn, monkeypatch, inherited, second_ranks):
    for name, value in (inherited | {"GPU_DEVICE_ORDINAL": "4,5"}).items():
        monkeypatch.setenv(name, value)
    mesh = spawn(2, gpus=1)
    assert variables(mesh, CUDA, HIP, ROCR, "GPU_DEVICE_ORDINAL")[1] == (*second_ranks, None)
    assert gpus(mesh)[1] == "5"


@on_any_vendor
@pytest.mark.parametrize("inherited", [{CUDA: "0", HIP: "1"}, {CUDA: "2", ROCR: "4,5"}])
def test_masks_that_disagree_are_named(inherited):
    with pytest.raises(shoal.PlacementError, match=rf"masks disagree: {CUDA}='\d', \w+="):
        gpus_of(inherited)


def test_amd_masks_count_for_nothing_beside_nvidias_driver(tmp_path):
    (tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    assert gpus_of({CUDA: "1", ROCR: "4,5"}, str(tmp_path)).names == ("1",)


def test_without_a_mask_amd_gpus_are_the_nodes_that_can_be_opened(tmp_path):
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node, (simds, minor) in enumerate([(0, 0), (1216, 128), (1216, 129), (1216, 130)]):
        folder = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
    for minor in 0, 128, 130:
        (tmp_path / f"dev/dri/renderD{minor}").touch()
    assert gpus_of({}, str(tmp_path))[:2] == (("0", "1"), (ROCR,))


def test_without_a_mask_nvidia_gpus_are_those_that_the_library_reports(check, tmp_path, monkeypatch):
    source = """
        #include <cstdio>
        extern "C" {
        int nvmlInit_v2() { return 0; }
        int nvmlShutdown() { return 0; }
        int nvmlDeviceGetCount_v2(unsigned* count) { *count = 3; return 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* out) { *out = index; return index == 1; }
        int nvmlDeviceGetUUID(long device, char* text, unsigned size) {
            return snprintf(text, size, "GPU-%ld", device) < 0;
        }
        }
    """
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    @check
    def program(cluster):
        masks = cluster.spawn(Actor, 2, gpus=1)().all(Actor.run)(os.getenv, "CUDA_VISIBLE_DEVICES").result()
        assert masks == ["GPU-0", "GPU-2"]
        assert "libcuda" not in Path("/proc/self/maps").read_text()


def test_a_role_that_sees_all_gpus_beside_one_that_is_masked(spawn, four):
    spawn(gpus=1)
    masked = spawn(3, gpus=1)
    unmasked = spawn(3, beside=masked, visible_gpus="all")
    assert seen(masked) == [([gpu], gpu, [gpu]) for gpu in "567"]
    assert seen(unmasked) == [(list("4567"), gpu, [gpu]) for gpu in "567"]


@pytest.mark.parametrize("value", ["0", "", None])
@pytest.mark.parametrize("options", [{}, {"gpus": 0}])
def test_with_no_gpus_asked_for_the_mask_is_left_alone(spawn, monkeypatch, value, options):
    if value is not None:
        monkeypatch.setenv(CUDA, value)
    assert variables(spawn(**options), CUDA, HIP, ROCR) == [(value, None, None)]


def test_three_roles_that_fit_singly_but_not_together(spawn, four):
    spawn(2, name="trainer", gpus=1)
    spawn(name="critic", gpus=1)
    with pytest.raises(shoal.PlacementError) as caught:
        spawn(name="sampler", gpus=2)
    assert str(caught.value) == (
        f"mesh 'sampler' needs 1 x 2 GPUs, but {os.uname().nodename} has 4 in {CUDA}, of which 1 free: "
        "GPU 4,5, held by 'trainer' and GPU 6, held by 'critic'"
    )


def test_lists_name_gpus_by_position_or_as_the_mask_does(spawn, four):
    assert gpus(spawn(2, gpus=[3, "4"])) == ["7", "4"]
    assert gpus(spawn(3, gpus=shoal.each([[2, 1], [1], []]))) == ["65", "5", ""]
    for wrong, text in ([0], "position 0, .* held by 'probe'"), ([4], "position 4"), (["0"], "GPU '0', but"):
        with pytest.raises(shoal.PlacementError, match=text):
            spawn(gpus=wrong)


def test_beside_shares_gpus_in_any_grouping_and_in_its_own_processes(spawn, four):
    trainer = spawn(4, name="trainer", gpus=1)
    sampler = spawn(2, beside=trainer, gpus=2)
    assert gpus(sampler) == ["45", "67"]
    assert not set(ask(trainer, os.getpid)) & set(ask(sampler, os.getpid))
    assert gpus(spawn(2, beside=trainer[2:])) == ["6", "7"]
    assert gpus(spawn(beside=trainer, gpus=0)) == [""]
    with pytest.raises(
        shoal.PlacementError, match="needs 5 x 1 GPUs, but 'trainer', which it is beside, has 4"
    ):
        spawn(5, beside=trainer)


def test_beside_sees_its_neighbours_gpus_after_the_drivers_mask_has_changed(spawn, four, monkeypatch):
    trainer = spawn(2, gpus=[2, 3])
    monkeypatch.setenv(CUDA, "0")
    assert seen(spawn(2, beside=trainer, visible_gpus="all")) == [(list("4567"), gpu, [gpu]) for gpu in "67"]
    assert seen(spawn(beside=trainer, gpus=2, visible_gpus="all")) == [(list("4567"), "6", ["6", "7"])]


def test_beside_takes_a_mask_of_the_users_only_if_it_gets_no_gpus(spawn, four):
    assert variables(spawn(beside=spawn(), env={CUDA: "1"}), CUDA) == ["1"]
    with pytest.raises(ValueError, match=f"env= sets {CUDA}"):
        spawn(beside=spawn(gpus=1), env={CUDA: "1"})


def test_a_shared_gpu_is_free_only_when_every_mesh_on_it_has_stopped(spawn, four):
    trainer = spawn(gpus=4)
    sampler = spawn(name="sampler", beside=trainer)
    trainer.restart()
    assert gpus(trainer) == gpus(sampler) == ["4567"]
    trainer.stop()
    with pytest.raises(shoal.PlacementError, match="held by 'sampler'"):
        spawn(gpus=1)
    with pytest.raises(shoal.Error, match="was stopped, so it cannot have another beside it"):
        spawn(beside=trainer)
    sampler.stop()
    assert gpus(spawn(gpus=1)) == ["4"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"gpus": 0.5}, "beside= shares GPUs"),
        ({"gpus": -1}, "whole number"),
        ({"gpus": "0,1"}, "whole number"),
        ({"gpus": [0, 1, 2]}, "3 GPUs do not divide among 2"),
        ({"gpus": shoal.each([0, 1])}, "a list of GPUs for each rank"),
        ({"gpus": 1, "env": {CUDA: "0"}}, f"env= sets {CUDA}"),
        ({"visible_gpus": True}, "'own' or 'all'"),
        ({"threads": 0}, "from 1 up"),
        ({"env": shoal.each([{}])}, "has 1 values, but the mesh has 2"),
        ({"wrapper": "nsys profile"}, "list of a command's words"),
        ({"preload": "torch"}, "list of modules"),
        ({"preload": ["json"], "wrapper": ["env"]}, "no wrapper can start"),
        ({"python": "/nowhere"}, "neither an interpreter nor"),
        ({"beside": "trainer"}, "takes a mesh"),
        ({"num_gpus": 1}, "no option 'num_gpus'"),
    ],
)
def test_bad_options_are_named(spawn, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        spawn(2, **options)
