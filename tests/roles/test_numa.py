"""Workers are really bound here, but to the nodes of a sysfs that the tests make up."""

import os
import subprocess
import sys
from pathlib import Path

import numa_host
import pytest
from prelude import Actor, raised, spawn

from shoal._engines.hosts.topology import Topology, topology_of
from shoal._engines.placement.numa import binding_of
from shoal._util.ranges import numbers_in

CPUS = sorted(os.sched_getaffinity(0))[-2:]  # of nodes 0 and 1
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="each node needs a CPU")


@pytest.fixture(scope="module")
def host_variables(tmp_path_factory):
    return numa_host.make(tmp_path_factory.mktemp("numa"))


@pytest.fixture
def on_two_nodes(drive, host_variables, monkeypatch):
    for name, value in host_variables.items():
        monkeypatch.setenv(name, value, prepend=":")
    return lambda program: drive(program, prepare=lambda: os.sched_setaffinity(0, CPUS)).finish()


def cpus_of(mesh):
    found = mesh.all(Actor.run)(os.sched_getaffinity, 0).result()
    mesh.stop()
    return [sorted(some) for some in found]


def memory_policy():
    return Path("/proc/self/numa_maps").read_text().split()[1]


@two_cpus
@pytest.mark.parametrize("way", ["exec", "fork", "afresh"])
def test_a_worker_is_bound_before_its_imports_and_again_after_a_restart(on_two_nodes, way):
    @on_two_nodes
    def program():
        Path("early.py").write_text("import os; os.getenv('RANK'); CPUS = os.sched_getaffinity(0)")
        preload = {"exec": [], "fork": ["decimal"], "afresh": ["early"]}[way]
        mesh = spawn(2, gpus=1, preload=preload)
        for _ in range(2):
            seen = mesh.all(Actor.run)(lambda: __import__("early").CPUS).result()
            assert seen == [{CPUS[1]}, {CPUS[0]}], seen
            mesh.restart()
        assert mesh.variables()[0]["SHOAL_NUMA_BINDING"] == f"1:{CPUS[1]}"


@two_cpus
def test_memory_is_preferred_where_the_kernel_allows_and_nothing_else_has_been_chosen(on_two_nodes):
    allowed = "from shoal import _core; _core.prefer_memory_of(0); "
    shown = "print(open('/proc/self/numa_maps').read().split()[1])"
    if (
        not os.path.exists("/proc/self/numa_maps")
        or "Seccomp:\t0" not in Path("/proc/self/status").read_text()
    ):
        pytest.skip("this kernel has no memory policies, or a filter may forbid them")
    has_second = os.path.exists("/sys/devices/system/node/node1")

    @on_two_nodes
    def program():
        policies = spawn(2, gpus=1).all(Actor.run)(memory_policy).result()
        assert policies == ["prefer:1" if has_second else "default", "prefer:0"], policies

    numbers = {"x86_64": 238, "aarch64": 237}  # of set_mempolicy
    if number := numbers.get(os.uname().machine):
        interleave = (
            f"import ctypes; ctypes.CDLL(None).syscall({number}, 3, ctypes.byref(ctypes.c_ulong(1)), 64); "
        )
        output = subprocess.check_output([sys.executable, "-c", interleave + allowed + shown], text=True)
        assert output == "interleave:0\n"


@two_cpus
def test_what_the_user_has_chosen_stands(on_two_nodes):
    @on_two_nodes
    def program():
        alone = spawn(gpus=1)
        assert alone.variables()[0]["OMP_NUM_THREADS"] == "1"
        assert cpus_of(alone) == [CPUS[1:]]
        assert cpus_of(spawn(gpus=1, wrapper=["taskset", "-c", str(CPUS[0])])) == [CPUS[:1]]
        for options in (
            {"gpus": 0},
            {"gpus": 2},
            {"gpus": 1, "threads": 2},
            {"gpus": 1, "env": {"SHOAL_NUMA": "0"}},
        ):
            mesh = spawn(**options)
            assert (mesh.variables()[0]["OMP_NUM_THREADS"], cpus_of(mesh)) == ("2", [CPUS]), options
        assert "SHOAL_NUMA must be 0 or 1" in str(
            raised(ValueError, spawn, gpus=2, env={"SHOAL_NUMA": "off"})
        )
        assert cpus_of(spawn(2, gpus=1)) == [CPUS[1:], CPUS[:1]]


@two_cpus
@pytest.mark.parametrize(
    ("variables", "nodes"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1,GPU-0,7,GPU-unknown"}, [0, 1, None, None]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-9-ab,MIG-GPU-0-ab/1/0,0", "MIG": "1"}, [0, 1, None]),
        ({"CUDA_VISIBLE_DEVICES": "0", "UNLIKE": "1"}, [None]),
        ({"CUDA_VISIBLE_DEVICES": "0", "UNLIKE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [1]),
    ],
)
def test_each_kind_of_name_in_a_mask(on_two_nodes, monkeypatch, variables, nodes):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    @on_two_nodes
    def program():
        assert cpus_of(spawn(len(nodes), gpus=1)) == [
            CPUS if node is None else [CPUS[node]] for node in nodes
        ]


def test_nodes_count_only_with_cpus_that_are_allowed(tmp_path):
    numa_host.write_sysfs(tmp_path, ["0-3,8-11", "4-7,12-15", ""])
    assert topology_of({2, 3, 8, 12}, str(tmp_path)).cpus == {0: {2, 3, 8}, 1: {12}}
    assert topology_of({0, 1}, str(tmp_path)) == topology_of({0, 4}, str(tmp_path / "none")) == Topology()


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="NVIDIA's GPUs come first")
def test_an_amd_gpu_is_where_its_render_device_is(tmp_path):
    numa_host.write_sysfs(tmp_path, ["0", "1"])
    for gpu, node in enumerate([1, -1, None]):
        properties = f"simd_count 8\ndrm_render_minor {128 + gpu}"
        files = {
            f"sys/class/kfd/kfd/topology/nodes/{gpu}/properties": properties,
            f"dev/dri/renderD{128 + gpu}": "",
            f"sys/class/drm/renderD{128 + gpu}/device/{'numa_node' if node else 'uevent'}": node,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    assert topology_of({0, 1}, str(tmp_path)).nodes == (1, -1, -1)


HALVES, QUARTERS = ["0-31", "32-63"], ["0-15", "16-31", "32-47", "48-63"]


@pytest.mark.parametrize(
    ("cpus", "nodes", "workers", "threads", "expected"),
    [
        (HALVES, [0, 0, 1, 1], "0 1 2 3", None, ("0:0-31", 16)),
        (HALVES, [0, 0, 1, 1], "0 1", None, ("0:0-31", 16)),
        (HALVES, [0, 0, 1, 1], "0 1", 16, ("0:0-31", 16)),
        (HALVES, [0, 0, 1, 1], "0 1", 17, None),
        (HALVES, [0, 0, 1, 1], "0 1 2 3", 64, ("0:0-31", 16)),  # it has no more without
        (HALVES, [0, 1], "01", None, None),
        (HALVES, [-1, 0], "0 1", None, None),
        (HALVES, [0, -1], "01", None, None),
        (HALVES, [2, 0], "0 1", None, None),  # a node with no CPUs
        (QUARTERS, [3, 1, 1, 1], "01 23", None, ("1,3:16-31,48-63", 24)),
        (QUARTERS, [3], "0", None, ("3:48-63", 16)),
        (["0-1", "32-61"], [0, 1], "0 1", None, None),
        (["0-1", "32-61"], [0, 1], "1 0", None, ("1:32-61", 16)),
    ],
)
def test_the_first_worker_is_bound_only_where_it_is_not_short_of_cpus(
    cpus, nodes, workers, threads, expected
):
    topology, gpus = Topology(dict(enumerate(map(numbers_in, cpus))), tuple(nodes)), workers.split()
    share = sum(map(len, topology.cpus.values())) // len(gpus)
    assert binding_of(topology, gpus[0], gpus, {}, share, threads) == expected
    assert binding_of(topology, gpus[0], gpus, {"OMP_PLACES": "{0,1}"}, share, threads) is None
