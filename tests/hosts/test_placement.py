"""Which host and GPUs each rank gets, and at what address it is reached."""

import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numa_host
import pytest
from host_programs import command, preload_on, shown
from hypothesis import given, settings
from hypothesis import strategies as st
from prelude import spawn
from scripting import script_of
from testbed import Testbed, need

import shoal
from shoal._engines.placement.role import role_of
from shoal._engines.placement.spreading import counts_by_host

GPUS = {name: {"CUDA_VISIBLE_DEVICES": "a,b,c,d"} for name in ("n1", "n2", "n3")}


def look(mesh, *names):
    def mine():
        return ":".join([shoal.context().host, *(os.environ[name] for name in names)])

    print(*mesh.all("run")(mine).result())


@pytest.mark.parametrize(
    ("shape", "options", "room", "counts"),
    [
        (6, {"gpus": 1}, [4, 4, 4], [4, 2, 0]),
        (4, {"gpus": 1}, [2, 4, 8], [0, 4, 0]),
        (6, {"gpus": 1, "hosts": 2}, [4, 4, 4], [3, 3, 0]),
        (6, {"gpus": 1, "hosts": "all"}, [1, 0, 4, 4], [1, 0, 3, 2]),
        ({"dp": 2, "tp": 3}, {"gpus": 1}, [4, 4], [3, 3]),
        ({"dp": 2, "tp": 2}, {"gpus": 1, "hosts": "all"}, [4, 4, 4], [2, 2, 0]),
        ({"dp": 1, "tp": 8}, {"gpus": 1}, [4, 4], [4, 4]),
        (9, {"gpus": 1}, [4, 4], None),
        (2, {"hosts": 2}, [2], None),
        (8, {}, [8, 8], [8, 0]),
        (10, {}, [10, 10], [8, 2]),
        (4, {"threads": 4}, [4, 4], [2, 2]),
        (41, {}, [41, 41], [21, 20]),
    ],
)
def test_counts_on_hosts_with_eight_cpus(shape, options, room, counts):
    assert counts_by_host(role_of(shape, options), room, [8] * len(room)) == counts


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5), st.integers(1, 4), st.lists(st.integers(0, 9), max_size=5), st.integers(0, 4))
def test_a_mesh_is_placed_whole_whenever_it_fits(dp, tp, room, hosts):
    hosts = min(hosts, dp * tp) or None
    counts = counts_by_host(role_of({"dp": dp, "tp": tp}, {"gpus": 1, "hosts": hosts}), room)
    best = sorted(filter(None, room), reverse=True)[:hosts]
    assert (counts is not None) == (sum(best) >= dp * tp and len(best) >= (hosts or 0))
    if counts:
        assert sum(counts) == dp * tp
        assert all(count <= most for count, most in zip(counts, room, strict=True))
        assert hosts in (None, sum(map(bool, counts)))


def test_ranks_go_by_host_and_then_gpu(bed, across):
    def program():
        trainer = spawn(6, gpus=1, visible_gpus="all", name="trainer")
        look(trainer, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        look(spawn(3, gpus=2, beside=trainer), "CUDA_VISIBLE_DEVICES")
        look(spawn(2, gpus=2), "CUDA_VISIBLE_DEVICES", "MASTER_ADDR")
        try:
            spawn(3, gpus=1, name="late")
        except shoal.PlacementError as error:
            print(error)

    assert across(bed, program, nodes=bed.nodes[::-1], variables=GPUS).finish().splitlines() == [
        "n1:0:4 n1:1:4 n1:2:4 n1:3:4 n2:0:2 n2:1:2",
        "n1:a,b n1:c,d n2:a,b",
        "n3:a,b:10.77.0.3 n3:c,d:10.77.0.3",
        "mesh 'late' needs 3 x 1 GPUs, but n1 has 4 in CUDA_VISIBLE_DEVICES, of which 0 free: "
        "GPU a,b,c,d, held by 'trainer' and GPU a,b,c,d, held by 'actor'",
        "  n2 has 4 in CUDA_VISIBLE_DEVICES, of which 2 free: "
        "GPU a,b, held by 'trainer' and GPU a,b, held by 'actor'",
        "  n3 has 4 in CUDA_VISIBLE_DEVICES, of which 0 free: GPU a,b,c,d, held by 'actor-2'",
    ]


def test_twenty_meshes_at_once_have_their_own_ports(bed, across):
    def program():
        def listen():
            global server
            server = socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
            return server.getsockname()

        meshes = list(ThreadPoolExecutor(20).map(lambda _: spawn(preload=["socket"]), range(20)))
        print(len({mesh.one("run")(listen).result() for mesh in meshes}))

    assert across(bed, program, nodes=bed.nodes[:1]).finish() == "20\n"


def test_two_hosts_are_asked_for_and_one_exists(cluster):
    with pytest.raises(shoal.PlacementError, match="needs 2 workers on 2 hosts, but this run has only "):
        cluster.spawn(dict, 2, hosts=2)()


@pytest.mark.parametrize(
    "options",
    [{"hosts": 0}, {"hosts": 3}, {"hosts": "each"}, {"ray": {"gpus": 1}}, {"ray": {"resources": {"a": -1}}}],
)
def test_bad_options(cluster, options):
    with pytest.raises((TypeError, ValueError), match=r"(?i)^(hosts|ray)"):
        cluster.spawn(dict, 2, **options)


def add_network(bed, interface, network):
    """With no cable, as a container bridge has."""
    for machine in bed.login, *bed.nodes:
        machine.ip(f"link add {interface} up type bridge", f"addr add {network}.1/24 dev {interface}")


def test_addresses_that_lead_nowhere_are_passed_over_and_not_listened_on(bed, across):
    add_network(bed, "docker0", "172.17.0")
    add_network(bed, "storage", "10.1.0")

    def program():
        look(spawn(), "MASTER_ADDR")
        sys.stdout.flush()
        input()

    driver = across(bed, program)
    assert driver.read_line() == "n1:10.77.0.1"
    for machine in bed.login, *bed.nodes:
        lines = machine.run("ss", "-Hltn", capture_output=True).stdout.splitlines()
        assert [line.split()[3].partition(":")[0] for line in lines] == [machine.address]


def test_the_network_can_be_chosen(bed, across, monkeypatch):
    for number, machine in enumerate([bed.login, *bed.nodes]):
        machine.ip(f"addr add 10.88.0.{number + 10}/24 dev eth0")
    monkeypatch.setenv("SHOAL_ADDRESS", "10.88.0.0/24")

    def program():
        look(spawn(), "MASTER_ADDR")

    assert across(bed, program).finish() == "n1:10.88.0.11\n"
    monkeypatch.setenv("SHOAL_ADDRESS", "ib0")

    def program():
        pass

    driver = across(bed, program)
    driver.finish(1)
    assert "SHOAL_ADDRESS='ib0' is no interface or network of this host, which has" in driver.stderr


def test_ipv6_only(across):
    need()

    def program():
        mesh = spawn(2, hosts=2)
        look(mesh, "MASTER_ADDR")
        print(mesh[1].one("run")(len, shoal.after(mesh[0].one("run")(bytes, 10**6))).result())

    with Testbed(2, ipv6=True) as bed:
        assert across(bed, program).finish() == "n1:fd77::1 n2:fd77::1\n1000000\n"


def test_a_firewall_between_two_hosts_is_named_before_any_worker_starts(bed, across):
    bed.nodes[0].drop(bed.nodes[2])

    def program():
        spawn(2, hosts=2).ready()
        spawn(3, hosts=3, name="wide")

    driver = across(bed, program)
    driver.finish(1)
    assert "the hosts of mesh 'wide' cannot all reach each other" in driver.stderr
    assert "n1 (10.77.0.1) cannot reach n3 at 10.77.0.3:" in driver.stderr
    assert "reach n2" not in driver.stderr


def test_a_host_that_cannot_reach_the_driver_says_what_it_tried(bed, across):
    bed.nodes[1].drop(bed.login)

    def program():
        pass

    driver = across(bed, program)
    driver.finish(1)
    assert "shoal: n2: cannot reach the driver" in driver.stderr
    assert "10.77.0.200:" in driver.stderr
    driver.wait_until_nothing_is_left()


def test_a_preloaded_temporary_folder_goes_with_the_run_on_every_host(bed, on_hosts, tmp_path, monkeypatch):
    def heavy():
        global folder
        folder = tempfile.TemporaryDirectory()

    (tmp_path / "heavy.py").write_text(script_of(heavy))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    driver = on_hosts(bed, *command(preload_on, 2, "heavy")[1:], nodes=bed.nodes[:1])
    [folders] = shown(driver.finish())
    driver.wait_until_nothing_is_left()
    assert len(set(folders)) == 2
    assert not any(map(os.path.exists, folders))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each node needs a CPU")
def test_each_host_binds_its_workers_by_its_own_numa_nodes(bed, across, tmp_path):
    def program():
        mesh = spawn(2, gpus=1, hosts=2, threads=1)
        print(*(sorted(cpus) for cpus in mesh.all("run")(os.sched_getaffinity, 0).result()))

    theirs = numa_host.make(tmp_path) | {"CUDA_VISIBLE_DEVICES": "0"}
    theirs["PYTHONPATH"] += f":{os.path.dirname(__file__)}"
    variables = {"n1": theirs, "n2": {"CUDA_VISIBLE_DEVICES": "a"}}
    cpus = sorted(os.sched_getaffinity(0))
    assert across(bed, program, bed.nodes[:2], variables).finish() == f"{cpus[-1:]} {cpus}\n"
