"""The SLURM engine, on a real cluster."""

import json
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from host_programs import each, show, shown
from prelude import Actor, forever, spawn, start, touch, wait_for
from recipes.conftest import prompt_file, tiny_model  # noqa: F401
from scripting import script_of
from slurm_cluster import NODES, until

import shoal
from shoal._engines.hosts.host import ThisHost
from shoal._engines.slurm.job import Job
from shoal._engines.slurm.notation import cpu_counts, node_names


def variables_of(host):
    return host.run(ThisHost.facts).variables


def survey():
    def resources(host):  # with SLURM's count of CPUs, since this machine may have fewer
        node, cpus = (variables_of(host)[name] for name in ("SLURMD_NODENAME", "SLURM_CPUS_ON_NODE"))
        return [host.name, node, int(cpus), len(host.gpus().names), host.number == 0]

    with shoal.start() as cluster:
        show([resources(host) for host in cluster._controller.engine.all_hosts()])


def checkpointing():
    start(grace=100)
    mesh = spawn(2, hosts=2)
    pids = each(mesh, os.getpid)
    if "SLURM_RESTART_COUNT" in os.environ:
        sys.exit(print("resumed"))
    try:
        forever("training")
    except shoal.Terminated:
        print("noticed", flush=True)
        wait_for("go")
        time.sleep(0.5)  # a worker that took its SIGTERM for its own would have died by now
        assert each(mesh, os.getpid) == pids
        print("checkpointed", flush=True)
        raise


@pytest.fixture
def script(tmp_path):
    def script(program):
        (tmp_path / "main.py").write_text(script_of(program))
        return [sys.executable, "main.py"]

    return script


@pytest.fixture
def salloc(slurm, script, tmp_path):
    """Starts a driver on the login host."""
    return lambda program, *options: slurm.start(
        "salloc", "--nodes=2", *options, *script(program), folder=tmp_path
    )


@pytest.fixture
def submit(slurm, script, tmp_path):
    """Starts a driver on n1."""
    return lambda program, *options: slurm.submit(
        "--nodes=2", *options, "--", *script(program), folder=tmp_path
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def steps(slurm):
    return slurm.run("squeue", "--steps", "--noheader", "--format=%j").split().count("shoal")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n1", "n1"),
        ("b,a-1.x,gpu[08-10,012],n[9-10]", "b a-1.x gpu08 gpu09 gpu10 gpu012 n9 n10"),
        ("r[1-2]n[01,3]-ib", "r1n01-ib r1n3-ib r2n01-ib r2n3-ib"),
        ("n[0-1],n[098-100]", "n0 n1 n098 n099 n100"),
    ],
)
def test_node_lists(text, names):
    assert node_names(text) == names.split()


@pytest.mark.parametrize(
    "text", ["", "a,,b", "a b", "n[1-2", "n1]", "n[]", "n[2-1]", "n[a]", "n[[1]]", "n[1,]"]
)
def test_a_malformed_node_list_is_named(text):
    with pytest.raises(shoal.Error, match=re.escape(f"node list {text!r}")):
        node_names(text)


def test_cpu_counts():
    assert cpu_counts("24(x2),8,128(x10)") == [24, 24, 8, *[128] * 10]
    for text in "", "24(2)", "24(x0)", "4,", "x":
        with pytest.raises(shoal.Error, match=re.escape(f"CPU counts {text!r}")):
            cpu_counts(text)


def test_variables_that_describe_no_job():
    with pytest.raises(shoal.Error, match=r"SLURM_JOB_ID is not set.*shoal submit"):
        Job({})
    with pytest.raises(shoal.Error, match="are for 3 nodes"):
        Job({"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_CPUS_PER_NODE": "4(x3)"})


@pytest.mark.parametrize(
    ("options", "resources"),
    [
        ("--nodes=2 --gpus-per-node=1 --cpus-per-task=3", [(3, 1), (3, 1)]),
        ("--nodes=2 --gres=gpu:2 --ntasks-per-node=2 --gpu-bind=single:1 --export=NONE", [(2, 2), (2, 2)]),
        slow("--nodes=2 --ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1", [(4, 2), (4, 2)]),
        ("--nodes=2 --gpus=4", [(1, 2), (1, 2)]),
        slow("--nodes=2 --exclusive --gres=gpu:1", [(4, 2), (4, 2)]),
        slow("--nodes=3 --exclusive", [(4, 2), (4, 2), (2, 1)]),
        ("--nodes=3 --ntasks=5 --gpus-per-task=1", [(2, 2), (2, 2), (1, 1)]),
    ],
)
def test_hosts_have_what_the_job_has(slurm, script, tmp_path, options, resources):
    settings = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH", "SHOAL_RUNS_DIR")}
    settings |= {"SLURM_CONF": slurm.variables["SLURM_CONF"], "SRUN_CPUS_PER_TASK": 1, "SLURM_EXACT": 1}
    words = ["env", *(f"{name}='{value}'" for name, value in settings.items()), *script(survey)]
    arguments = [*options.split(), "--output=out", f"--wrap={' '.join(words)}; echo ended"]
    slurm.start("sbatch", *arguments, folder=tmp_path).finish()
    until(lambda: (tmp_path / "out").exists() and "ended" in (tmp_path / "out").read_text())
    output = (tmp_path / "out").read_text()
    expected = [[f"n{number}", f"n{number}", *has, number == 1] for number, has in enumerate(resources, 1)]
    assert shown(output) == [expected], output


def test_a_login_host_gets_no_workers(salloc):
    driver = salloc(survey, "--cpus-per-task=2")
    assert shown(driver.finish()) == [[["n1", "n1", 2, 0, False], ["n2", "n2", 2, 0, False]]]
    assert re.search(r"SLURM job \d+, on 2 hosts", driver.stderr)


def test_one_node_needs_no_srun(submit):
    def program():
        os.environ["PATH"] = ""
        survey()

    driver = submit(program, "--nodes=1", "--sbatch=nodelist=n1")
    assert shown(driver.finish()) == [[["n1", "n1", 1, 0, True]]]


@pytest.mark.parametrize(("cpus", "is_own"), [(1, False), (2, True)])
def test_a_driver_in_a_step(slurm, script, tmp_path, cpus, is_own):
    words = ["salloc", "-wn1", "-c2", "srun", "--ntasks=1", f"-c{cpus}", *script(survey)]
    assert shown(slurm.start(*words, folder=tmp_path).finish()) == [[["n1", "n1", 2, 0, is_own]]]


def test_srun_options_reach_every_node(submit):
    @submit
    def driver():
        cluster = start(srun=["--export=ALL,INSIDE=the container"])
        show([variables_of(host)["INSIDE"] for host in cluster._controller.engine.all_hosts()])

    assert shown(driver.finish()) == [["the container"] * 2]


def test_copies_of_the_driver_are_refused(slurm, script, tmp_path):
    def program():
        shoal.start()

    command = slurm.start("srun", "--ntasks=2", *script(program), folder=tmp_path)
    assert command.process.wait() != 0
    assert "srun started 2 copies of this program" in command.stderr


def test_two_runs_share_an_allocation(salloc):
    @salloc
    def driver():
        runs = [shoal.start(), shoal.start()]
        _, second = (run.spawn(Actor, 2, hosts=2)().ready() for run in runs)
        runs[0].stop()
        show(each(second, socket.gethostname))

    assert shown(driver.finish()) == [["n1", "n2"]]


def on_n2(command):
    """Options with which that stands in for the host daemon on n2."""
    return ["sh", "-c", f'if [ $SLURMD_NODENAME = n2 ]; then {command}; fi; exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"srun": on_n2("echo no such image >&2; exit 1")}, r"on n2 in SLURM job.*n2 \| no such image"),
        ({"srun": ["--no-such-option"]}, "on n1, n2 in SLURM job.*unrecognized option"),
        (
            {"srun": on_n2("echo pulling >&2; exec sleep 600"), "join_timeout": 5},
            r"n2 did not join.*n2 \| pulling",
        ),
    ],
)
def test_a_step_that_does_not_start(slurm, salloc, options, said):
    @salloc
    def driver():
        try:
            shoal.start(**options)
        except shoal.Error as error:
            show(str(error))
            forever()

    driver.wait_for("shown")
    assert re.search(said, shown(driver.stdout)[0], re.DOTALL)
    until(lambda: len(slurm.leftovers()) == 2)  # salloc and the driver


@pytest.mark.parametrize("has_joined", [False, True])
def test_a_killed_driver_leaves_nothing(slurm, script, tmp_path, has_joined):
    srun = [] if has_joined else on_n2("touch ready; exec sleep 600")

    def program():
        show(os.getpid())
        start(srun=srun)
        spawn(2, hosts=2).ready()
        touch("ready")
        forever()

    words = script(program)
    job = slurm.start(
        "salloc", "--nodes=2", "sh", "-c", '"$@"; exec sleep 600', "sh", *words, folder=tmp_path
    )
    until((tmp_path / "ready").exists)
    os.kill(shown(job.stdout)[0], signal.SIGKILL)
    until(lambda: sorted(slurm.leftovers().values()) == ["salloc", "sleep"])
    until(lambda: steps(slurm) == 0)


def test_ctrl_c_reaches_only_the_driver(salloc):
    @salloc
    def driver():
        os.setpgid(0, 0)
        start()
        mesh = spawn(2, hosts=2).ready()
        for _ in range(2):  # srun ends its step at the second
            try:
                os.killpg(0, signal.SIGINT)
                forever()
            except KeyboardInterrupt:
                show(each(mesh, socket.gethostname))

    assert shown(driver.finish()) == [["n1", "n2"]] * 2


def test_a_lost_node_spares_the_others_and_is_used_again(slurm, salloc, tmp_path):
    def program():
        start()
        mesh = spawn(2, hosts=2, gpus=1)
        before = each(mesh, os.getpid)
        show("ready")
        try:
            mesh[1].all(Actor.run)(forever).result()
        except shoal.WorkerDied:
            time.sleep(2)  # longer than the cluster's WaitTime
            mesh.restart(only_dead=True)
        show([old == new for old, new in zip(before, each(mesh, os.getpid), strict=True)])
        show(each(mesh, socket.gethostname))

    driver = salloc(program, "--gpus-per-node=1")
    driver.wait_for("ready")
    slurm.kill_tasks("n2")
    assert shown(driver.finish()) == ["ready", [True, False], ["n1", "n2"]]


def test_a_node_that_hangs_is_replaced_and_cleared_at_the_end(slurm, salloc, tmp_path):
    def program():
        cluster = start(lost_after=3)
        mesh = spawn(2, hosts=2).ready()
        show("ready")
        try:
            mesh[1].all(Actor.run)(forever).result()
        except shoal.HostLost:
            mesh.restart(only_dead=True)
        show(each(mesh, socket.gethostname))
        wait_for("mended")
        cluster.stop()
        forever("stopped")

    driver = salloc(program, "--nodes=3")
    driver.wait_for("ready")
    slurm.kill_tasks("n2", signal.SIGSTOP)
    slurm.nodes["n2"].drop(slurm.login)
    driver.wait_for("shown", times=2)
    assert shown(driver.stdout) == ["ready", ["n1", "n3"]]
    slurm.nodes["n2"].mend()
    (tmp_path / "mended").touch()
    driver.wait_for("stopped")
    until(lambda: len(slurm.leftovers()) == 2)


@pytest.mark.slow
def test_a_frozen_node_that_is_not_lost_is_cleared_too(slurm, salloc, tmp_path):
    @salloc
    def driver():
        cluster = start(grace=1)
        spawn(2, hosts=2).ready()
        show("ready")
        wait_for("frozen")
        cluster.stop()
        forever("stopped")

    driver.wait_for("ready")
    slurm.kill_tasks("n2", signal.SIGSTOP)
    (tmp_path / "frozen").touch()
    driver.wait_for("stopped")
    until(lambda: len(slurm.leftovers()) == 2)


@pytest.mark.parametrize("cause", ["scancel", slow("requeue"), "preemption"])
def test_workers_live_through_the_grace_period(slurm, submit, tmp_path, cause):
    driver = submit(checkpointing, "--requeue", "--cpus-per-node=4")
    driver.wait_for("training")
    job = slurm.job()
    if cause == "preemption":  # only steps are signalled, and the driver is in none
        slurm.run("sbatch", "--partition=urgent", "--nodelist=n2", "--output=/dev/null", "--wrap=true")
    else:
        slurm.run(*(["scancel"] if cause == "scancel" else ["scontrol", "requeue"]), job)
    driver.wait_for("noticed")
    (tmp_path / "go").touch()
    driver.wait_for("checkpointed")
    if cause == "scancel":
        driver.finish(143)
    else:
        slurm.hurry(job)
        assert "resumed" in driver.finish()
    assert driver.stdout.count("got SIGTERM") == 1


def test_sigterm_to_every_process_and_then_sigkill(slurm, submit, tmp_path):
    @submit
    def driver():
        start(grace=100)
        mesh = spawn(4, hosts=2, preload=["json"]).ready()
        try:
            forever("training")
        except shoal.Terminated:
            print("noticed", flush=True)
            wait_for("go")
            time.sleep(0.5)
            each(mesh, lambda: touch(f"checkpoint-{shoal.context().rank}"))
            forever("checkpointed")

    driver.wait_for("training")
    for node in slurm.nodes:
        slurm.kill_tasks(node, signal.SIGTERM)
    driver.wait_for("noticed")
    (tmp_path / "go").touch()
    driver.wait_for("checkpointed")
    for node in slurm.nodes:
        slurm.kill_tasks(node)
    driver.finish(137)
    assert driver.stdout.count("got SIGTERM") == 1
    assert len(list(tmp_path.glob("checkpoint-*"))) == 4


def test_shoal_check(slurm, tmp_path):
    words = "salloc", "--nodes=3", "--exclusive", sys.executable, "-m", "shoal", "check", "--json"
    report = json.loads(slurm.start(*words, folder=tmp_path).finish())
    assert re.fullmatch(r"SLURM job \d+, on 3 hosts", report["engine"])
    found = [(host["name"], host["address"], host["gpus"]) for host in report["hosts"]]
    assert found == [(name, slurm.nodes[name].address, gpus) for name, (_, gpus) in NODES.items()]
    assert {"hosts": ["n3"], "text": "n3 has 1 GPU, but n1, n2 have 2 GPUs."} in report["warnings"]
    assert {link["from"] for link in report["bandwidth"]} == {*NODES}


@pytest.mark.slow
def test_grpo(slurm, tiny_model, prompt_file, tmp_path):  # noqa: F811
    steps = 3
    flags = f"--hosts=2 --trainers=2 --samplers=2 --steps={steps} --max-new-tokens=2 --out=out".split()
    words = sys.executable, "-m", "shoal", "grpo", *flags, f"--model={tiny_model}", f"--data={prompt_file}"
    before, _ = slurm.nodes["n2"].traffic()
    output = slurm.submit("--nodes=2", "--cpus-per-node=4", "--", *words, folder=tmp_path).finish()
    assert re.search(r"SLURM job \d+, on 2 hosts", output)
    assert f"step {steps}/{steps}" in output
    weights = (tmp_path / "out/model/model.safetensors").stat().st_size
    assert slurm.nodes["n2"].traffic()[0] - before > steps * weights


@pytest.mark.slow
def test_the_mesh_suite(slurm, tmp_path):
    suite = Path(__file__).with_name("mesh_suite.py")
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/t",
        suite,
    ]
    before = slurm.nodes["n2"].traffic()
    options = {"folder": tmp_path, "SHOAL_EXPECTED_ENGINE": "slurm"}
    slurm.submit("--nodes=2", "--cpus-per-node=4", "--", *words, **options).finish()
    assert slurm.nodes["n2"].traffic()[0] - before[0] > 1_000_000
