"""The Ray engine, on real Ray nodes. This process never loads Ray: see ray_cluster.py."""

import itertools
import json
import os
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import host_programs as programs
import pytest
import testbed
from host_programs import command, each, shown
from prelude import Actor, forever, raised, spawn, start
from ray_cluster import RayCluster
from ray_drivers import groups, hosts, inner_environment, masks, of_shoal, refusal, until_free, variable
from recipes.conftest import prompt_file, tiny_model  # noqa: F401
from scripting import script_of

import shoal

MIB = 2**20

pytestmark = pytest.mark.timeout(240)  # any of them may be the one that starts Ray


@pytest.fixture(scope="module")
def shared():
    """n1 is the head, and takes jobs. n3 joins before n2, whose raylet has a mask."""
    testbed.need()
    with RayCluster(3) as cluster:
        n1, n2, n3 = cluster.nodes
        cluster.start(n1, "--include-dashboard=true", f"--dashboard-host={n1.address}", gpus=2)
        cluster.start(n3, "--labels=zone=c", gpus=2, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1)
        cluster.start(n2, "--labels=zone=b", gpus=4, resources={"disk": 2}, CUDA_VISIBLE_DEVICES="7,5,6,4")
        yield cluster


def wait_until_nothing_is_left(cluster):
    while any(map(of_shoal, cluster.nodes)) or daemons_folders(cluster):
        time.sleep(0.02)


def daemons_folders(cluster):
    return list(cluster.home.glob("shoal-host-*"))


@pytest.mark.slow
def test_the_mesh_suite(shared, launch):
    suite = Path(__file__).parents[1] / "mesh_suite.py"
    before = shared.nodes[1].traffic()
    arguments = ["-m", "pytest", "-x", "-p", "no:cacheprovider", str(suite)]
    run = launch(shared, *arguments, SHOAL_EXPECTED_ENGINE="ray")
    output = run.process.stdout.read()
    assert run.process.wait() == 0, output + run.stderr
    # Its arrays, both ways. Ray's own traffic is a small part of that.
    assert all(now - then > 16 * MIB for now, then in zip(shared.nodes[1].traffic(), before, strict=True))


@pytest.mark.slow
def test_grpo_learns_across_two_hosts(shared, launch, terminal, tiny_model, prompt_file):  # noqa: F811
    flags = ["--hosts=2", "--trainers=2", "--samplers=2", "--steps=15", "--lr=0.01", "--max-new-tokens=2"]
    flags += ["--prompts=4", "--group=16"]  # so that the first steps find the answer, whatever the seed
    run = launch(shared, "-m", "shoal", "grpo", *flags, f"--model={tiny_model}", f"--data={prompt_file}")
    # Each sampler answers half of the prompts, so the one on n2 has had the weights.
    assert "accuracy: 0.0% -> 100.0%" in run.finish()
    assert (run.folder / "outputs/grpo-1/model/model.safetensors").exists()
    places = {(one["mesh"], one["rank"]): one["host"] for one in terminal.json("status")["workers"]}
    assert [places[mesh, rank] for mesh in ("trainer", "sampler") for rank in (0, 1)] == ["n1", "n2"] * 2


def test_a_job_is_submitted_from_elsewhere_and_stopped(shared, launch, tmp_path):
    def program():
        def look():
            import beside

            return beside.WORD, Path("data.txt").read_text(), os.environ["WORD"]

        start()
        until_free(GPU=8)
        mesh = spawn(2, hosts=2, gpus=1, ray={"labels": {"zone": "!c"}})
        assert hosts(mesh) == ["n1", "n2"]
        assert each(mesh, look) == [("beside", "data", "set")] * 2
        assert masks(mesh)[0] in "01"
        assert masks(mesh)[1] in "7564"
        assert masks(spawn(2, hosts=2)) == [None, "7,5,6,4"]
        assert all("working_dir_files" in folder for folder in each(mesh, os.getcwd))
        try:
            forever("ready")
        except shoal.Terminated:
            print("still on", *hosts(mesh), flush=True)
            raise

    (tmp_path / "code").mkdir()
    (tmp_path / "code/main.py").write_text(script_of(program))
    (tmp_path / "code/beside.py").write_text("WORD = 'beside'")
    (tmp_path / "data.txt").write_text("data")
    environment = {"env_vars": {"WORD": "set"}}
    address = f"http://{shared.nodes[0].address}:8265"
    job = launch(
        shared,
        *("-u", "-m", "ray.scripts.scripts", "job", "submit", "--submission-id=job"),
        *(f"--working-dir={tmp_path}", f"--runtime-env-json={json.dumps(environment)}"),
        *("--", shared.python, "code/main.py"),
        on=shared.login,
        RAY_ADDRESS=address,
    )
    output = "".join(itertools.takewhile(lambda line: line != "ready\n", job.process.stdout))
    assert "shoal: running on Ray at 10.77.0.1:6379, with 3 nodes." in output, output + job.stderr
    assert "Traceback" not in output, output
    shared.ray(shared.login, "job", "stop", "job", RAY_ADDRESS=address)
    assert "still on n1 n2" in job.finish()
    wait_until_nothing_is_left(shared)


@pytest.mark.parametrize(
    ("engine", "variables", "saved"),
    [
        ("auto", {}, [["saved", "n1", "n2"]]),
        pytest.param("local", {}, [["saved", "n1", "n1"]], marks=pytest.mark.slow),
        ("auto", {"RAY_JOB_STOP_WAIT_TIME_S": "1"}, []),
    ],
)
def test_a_stopped_job_has_its_grace_unless_its_user_set_the_wait(shared, launch, engine, variables, saved):
    name, address = f"{engine}-{len(variables)}", f"http://{shared.nodes[0].address}:8265"
    words = command(programs.checkpoint_at_sigterm, 4.5, {"engine": engine}, python=shared.python)
    job = launch(
        shared,
        *("-u", "-m", "ray.scripts.scripts", "job", "submit", f"--submission-id={name}"),
        *(f"--runtime-env-json={json.dumps({'env_vars': variables})}", "--", *words),
        on=shared.login,
        RAY_ADDRESS=address,
    )
    start = "".join(itertools.takewhile(lambda line: line != 'shown "training"\n', job.process.stdout))
    assert ("will not get its grace of 30 s" in start) == bool(variables), start
    shared.ray(shared.login, "job", "stop", name, RAY_ADDRESS=address)
    assert shown(job.finish()) == saved
    wait_until_nothing_is_left(shared)


def test_a_daemon_outlives_a_launcher_that_uv_started(shared, launch):
    uv = pytest.importorskip("uv").find_uv_bin()
    python = shlex.join([uv, "run", "--offline", "--no-project", f"--python={shared.python}", shared.python])
    driver = launch(shared, *command(programs.lose_the_launcher, python)[1:])
    assert shown(driver.finish()) == ["uv", ["n2"]]
    wait_until_nothing_is_left(shared)


@pytest.mark.parametrize(
    ("how", "reason"), [("removal", "group was removed"), ("shutdown", "ray.shutdown()")]
)
def test_workers_leave_gpus_that_ray_has_taken_back(shared, launch, tmp_path, how, reason):
    driver = launch(shared, *command(programs.lose_the_reservation, how)[1:], FAREWELLS=tmp_path)
    call, restart, farewells, bystander = shown(driver.finish())
    assert "stopped" in call
    assert reason in restart
    assert reason in driver.stderr.partition("stopping mesh 'trainer' and any beside it")[2]
    assert (farewells, bystander) == (["sampler", "trainer"], ["n1"])


def test_gpus_are_those_that_ray_granted(shared, script):
    def program():
        start()
        import ray

        until_free(GPU=8)
        whole = spawn(8, gpus=1)
        assert hosts(whole) == ["n1"] * 2 + ["n2"] * 4 + ["n3"] * 2
        assert masks(whole) == ["0", "1", "7", "5", "6", "4", "0", "1"]
        until_free(GPU=0)
        whole.stop()
        until_free(GPU=8)

        @ray.remote(num_gpus=1, resources={"disk": 0.5})
        class Stranger:
            def gpu(self):
                return ray.get_gpu_ids()[0]

        stranger = Stranger.remote()
        left = [gpu for gpu in "7564" if gpu != ray.get(stranger.gpu.remote())]
        on_n2 = {"labels": {"zone": "b"}}
        seeing = spawn(3, gpus=1, visible_gpus="all", ray=on_n2)
        assert masks(seeing) == [",".join(left)] * 3
        assert variable(seeing, "LOCAL_RANK") == ["0", "1", "2"]
        assert masks(spawn(1, beside=seeing, gpus=2, visible_gpus="all")) == [",".join(left)]
        assert masks(spawn(1, beside=seeing, gpus=[1])) == [left[1]]

    script(shared, program).finish()


def test_listed_gpus_and_what_strangers_hold(shared, script):
    def program():
        start()
        import ray

        until_free(GPU=8)
        listed = spawn(2, gpus=shoal.each([[3], [3, 0]]))
        assert masks(listed) == ["4", "4,7"]
        assert "Ray chooses them" in refusal(gpus=["7"])
        listed.stop()

        strangers = ray.util.placement_group([{"GPU": 3, "disk": 1}])
        assert strangers.wait(100)
        around = spawn(5, gpus=1)
        assert hosts(around) == ["n1", "n1", "n2", "n3", "n3"]
        assert len(groups()) == 2

    script(shared, program).finish()


def test_labels_resources_and_cpus(shared, script):
    def program():
        start()
        until_free(CPU=12, disk=2)
        assert hosts(spawn(ray={"labels": {"zone": "!in(b,c)"}})) == ["n1"]
        six = spawn(6)
        assert hosts(six) == ["n1"] * 4 + ["n2"] * 2
        assert variable(six, "LOCAL_RANK") == list("012301")
        assert variable(six, "LOCAL_WORLD_SIZE") == list("444422")
        crowd = spawn(6, ray={"labels": {"zone": "b"}})
        busy = spawn(2, threads=2, ray={"resources": {"disk": 1}})
        assert hosts(crowd) + hosts(busy) == ["n2"] * 8
        assert variable(busy, "OMP_NUM_THREADS") == ["2", "2"]
        until_free(CPU=8, disk=0)
        busy.stop()
        until_free(CPU=12, disk=2)
        modest = spawn(ray={"resources": {"CPU": 1, "disk": 1}})
        assert variable(modest, "OMP_NUM_THREADS") == ["1"]
        until_free(CPU=11)

    script(shared, program).finish()


def test_what_ray_does_to_its_actors_does_not_reach_workers(shared, script):
    def program():
        start()
        local = shoal.start("local").spawn(Actor)()

        def state():
            names = "PYTHONBREAKPOINT", "RAY_JOB_ID", "NEURON_RT_VISIBLE_CORES"
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            return (
                *map(os.environ.get, names),
                os.nice(0),
                Path("/proc/self/oom_score_adj").read_text(),
                blocked,
            )

        mesh = spawn(3, hosts="all")
        assert each(mesh, state) == each(local, state) * 3, each(mesh, state)
        assert masks(mesh) == [None, "7,5,6,4", None]
        assert variable(mesh, "OMP_NUM_THREADS") == [str(min(4, len(os.sched_getaffinity(0))))] * 3
        agents = each(mesh, os.getppid)
        assert each(spawn(3, hosts=3), os.getppid) == agents
        assert int(Path(f"/proc/{agents[0]}/stat").read_text().split()[3]) == os.getpid()

    script(shared, program).finish()


def test_a_request_that_cannot_be_met(shared, script):
    def program():
        start(join_timeout=1000)
        until_free(GPU=8)
        print(refusal(4, name="wide", hosts=4))
        print(refusal(name="picky", ray={"labels": {"zone": "z"}}))
        spawn(1, name="trainer", gpus=3)
        print(refusal(2, name="sampler", gpus=3))
        assert len(groups()) == 1

    driver = script(shared, program)
    output = driver.finish()
    assert "mesh 'wide' needs 4 x worker on 4 hosts, but Ray's cluster has:\n  n1: 4 CPU\n" in output
    assert "n2: 4 CPU, but its labels are {'zone': 'b'}" in output
    assert (
        "mesh 'sampler' needs 2 x 3 GPU, but Ray's cluster has:\n"
        "  n1: 4 CPU + 2 GPU\n  n2: 4 CPU + 4 GPU, 3 GPU held by 'trainer'\n  n3: 4 CPU + 2 GPU\n"
    ) in output


def test_a_mesh_waits_for_what_others_hold(shared, script):
    def program():
        start(join_timeout=2)
        import ray

        strangers = ray.util.placement_group([{"GPU": 4}])
        assert strangers.wait(100)
        assert "waited 2 s (join_timeout) for others to free theirs" in refusal(6, gpus=1)
        until_free(GPU=4)
        assert len(groups()) == 1

        def make_way():
            while not any(len(one["bundles"]) == 3 and one["strategy"] == "PACK" for one in groups()):
                time.sleep(0.02)
            ray.util.remove_placement_group(strangers)

        start()
        threading.Thread(target=make_way).start()
        mesh = spawn({"dp": 3, "tp": 2}, gpus=1)
        names = hosts(mesh)
        assert names == sorted(names)
        assert names[::2] == names[1::2]
        assert len(set(zip(names, masks(mesh), strict=True))) == 6

    driver = script(shared, program)
    driver.finish()
    assert "needs 6 x 1 GPU. Waiting up to 2 s (join_timeout) for others to free theirs" in driver.stderr


def test_the_users_placement_group_and_connection_stay(shared, script):
    def program():
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        ray.init()
        rays_handler = signal.getsignal(signal.SIGTERM)
        bundles = [{"GPU": 1, "disk": 1}, {"GPU": 2, "node:10.77.0.3": 0.01}, {"GPU": 1, "disk": 1}]
        group = ray.util.placement_group(bundles)

        def in_bundle(bundle):
            where = PlacementGroupSchedulingStrategy(group, bundle)
            return ray.remote(num_gpus=1, num_cpus=0, scheduling_strategy=where)(lambda: ray.get_gpu_ids()[0])

        with start() as cluster:
            mesh = spawn(4, gpus=1, ray={"placement_group": group})
            assert hosts(mesh) == ["n2", "n2", "n3", "n3"]
            gpus = masks(mesh)
            text = refusal(gpus=1, ray={"placement_group": group})
            assert "bundle 1 on n3: 0 GPU + 0.01 node:10.77.0.3" in text, text
            queued = [in_bundle(bundle).remote() for bundle in (0, 2)]
            assert not ray.wait(queued, timeout=2)[0]

        assert set(ray.get(queued)) == set(gpus[:2])
        assert [one["state"] for one in groups()] == ["CREATED"]
        assert signal.getsignal(signal.SIGTERM) is rays_handler
        ray.util.remove_placement_group(group)
        cluster = start()
        assert "was removed" in refusal(ray={"placement_group": group})
        ray.shutdown()
        assert "ray.shutdown() was called" in str(raised(shoal.Error, spawn))
        cluster.stop()
        assert not ray.is_initialized()

    script(shared, program).finish()


def test_meshes_share_the_bundles_that_their_ranks_name(shared, script):
    def program():
        import ray

        start()
        until_free(GPU=8)
        on_n2 = ray.util.placement_group([{"GPU": 1, "disk": 1}, {"GPU": 2, "disk": 1}])
        on_n1 = ray.util.placement_group([{"GPU": 1, "node:10.77.0.1": 0.01}])
        bundles = [(on_n2, 0), (on_n1, 0)]
        first, second = (
            spawn(2, gpus=1, ray={"bundles": bundles}),
            spawn(gpus=1, ray={"bundles": bundles[:1]}),
        )
        assert hosts(first) + hosts(second) == ["n2", "n1", "n2"]
        assert masks(second) == masks(first)[:1]
        assert masks(second)[0] in "7564"
        assert "bundle 1 on n2 has 2" in refusal(gpus=1, ray={"bundles": [(on_n2, 1)]})
        assert "bundle 2 of a placement group that has 2" in refusal(ray={"bundles": [(on_n2, 2)]})
        for kind, words, options in [
            (ValueError, "2 bundles, but the mesh has 1", {"ray": {"bundles": bundles}}),
            (ValueError, "gpus is 0 or 1", {"ray": {"bundles": bundles[:1]}, "gpus": 2}),
            (ValueError, "takes no hosts=", {"ray": {"bundles": bundles[:1]}, "hosts": 1}),
            (TypeError, "pairs of a placement group", {"ray": {"bundles": [on_n1]}}),
            (TypeError, "not in a str", {"ray": {"bundles": [("group", 0)]}}),
        ]:
            assert words in str(raised(kind, lambda options=options: spawn(**options)))

        ray.util.remove_placement_group(on_n1)
        while any(worker.phase != "stopped" for worker in first.status()):
            time.sleep(0.02)
        assert "was removed" in refusal(ray={"bundles": bundles[1:]})
        second.restart()
        assert masks(second)[0] in "7564"

    script(shared, program).finish()


def test_shoal_disconnects_when_its_last_run_ends(shared, script):
    def program():
        def caught():
            return next(line for line in open("/proc/self/status") if line.startswith("SigCgt")).split()[1]

        first, cluster = start(), start()
        assert not int(caught(), 16) >> signal.SIGSEGV - 1 & 1
        import ray

        first.stop()
        assert hosts(spawn()) == ["n1"]
        cluster.stop()
        assert not ray.is_initialized()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    script(shared, program).finish()


@pytest.mark.parametrize("is_connected", [False, True])
def test_sigterm_is_shoals(shared, script, is_connected):
    def program():
        if is_connected:
            import ray

            ray.init()
        start()
        mesh = spawn(2, hosts=2).ready()
        try:
            forever("ready")
        except shoal.Terminated:
            print(*hosts(mesh))
            raise

    driver = script(shared, program)
    driver.expect("ready")
    driver.process.terminate()
    assert driver.finish(128 + signal.SIGTERM) == "n1 n2\n"


def test_a_killed_driver_leaves_nothing(shared, script):
    wait_until_nothing_is_left(shared)

    def program():
        start()
        spawn(3, hosts=3, gpus=2).ready()
        forever("ready")

    driver = script(shared, program)
    driver.expect("ready")
    assert len(daemons_folders(shared)) == 2
    driver.process.kill()
    wait_until_nothing_is_left(shared)

    def wait_for_the_gpus():
        import ray

        ray.init()
        until_free(GPU=8)

    script(shared, wait_for_the_gpus).finish()


def test_the_runtime_environment_is_followed(shared, script):
    def program():
        import ray

        for folder, module in ("code", "task"), ("extra", "__init__"):
            os.mkdir(folder)
            Path(folder, f"{module}.py").write_text(f"WORD = {folder!r}")
        ray.init(runtime_env={"working_dir": "code", "py_modules": ["extra"], "env_vars": {"WORD": "set"}})
        shutil.rmtree("code"), shutil.rmtree("extra")

        def look():
            import beside
            import extra
            import task

            return task.WORD, extra.WORD, beside.WORD, os.environ["WORD"], os.path.exists("task.py")

        start()
        mesh = spawn(2, hosts=2)
        assert each(mesh, look) == [("code", "extra", "beside", "set", True)] * 2
        assert hosts(mesh) == ["n1.2", "n2"]

    script(shared, program, files={"beside.py": "WORD = 'beside'"}).finish()


def test_the_runtime_environments_interpreter_is_used(shared, script, tmp_path):
    python = str(inner_environment(tmp_path))

    def program():
        import ray

        ray.init(runtime_env={"py_executable": python})
        start()
        assert each(spawn(2, hosts=2), lambda: sys.executable) == [python] * 2

    script(shared, program).finish()


def test_the_drivers_host_holds_no_worker(shared, script):
    def program():
        start()
        mesh = spawn(2, hosts=2, ray={"labels": {"zone": "in(c, b)"}})
        assert each(mesh, socket.gethostname) == hosts(mesh) == ["n2", "n3"]
        assert variable(mesh, "MASTER_ADDR") == ["10.77.0.2"] * 2

    script(shared, program).finish()


def test_a_daemon_that_fails_shows_its_stderr(shared, script):
    def program():
        import ray

        ray.init(runtime_env={"env_vars": {"SHOAL_ADDRESS": "eth9"}})
        start(join_timeout=1000)
        try:
            spawn(2, hosts=2)
        finally:
            assert not groups()

    driver = script(shared, program)
    driver.finish(1)
    assert "Shoal's host daemon on n2 ended before it joined the run" in driver.stderr
    assert "SHOAL_ADDRESS='eth9' is no interface" in driver.stderr
    assert "AssertionError" not in driver.stderr


@pytest.mark.parametrize(
    ("address", "has_ray", "message"),
    [
        ("10.77.0.2:1", True, "no Ray cluster answers at 10.77.0.2:1"),
        ("local", True, "Shoal starts no Ray cluster"),
        ("http://10.77.0.1:8265", True, "not the address of a head"),
        ("ray://10.77.0.1:10001", True, "`ray job submit`"),
        ("10.77.0.1:6379", False, "Ray is not installed"),
    ],
)
def test_there_is_no_cluster_to_join(shared, script, address, has_ray, message):
    def program():
        if not has_ray:
            sys.modules["ray"] = None
        shoal.start()

    driver = script(shared, program, RAY_ADDRESS=address)
    driver.finish(1)
    assert "shoal.Error: " in driver.stderr
    assert message in driver.stderr
