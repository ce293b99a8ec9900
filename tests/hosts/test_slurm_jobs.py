"""What the SLURM job around a run means for it: other runs, its network, its components and its end."""

import os
import re
import shlex
import shutil
import signal

import host_programs as programs
import pytest
from host_programs import command, shown
from slurm_cluster import until

from shoal._engines.slurm.notation import seconds_in


@pytest.fixture
def edited_scontrol(tmp_path):
    """Returns a PATH whose scontrol edits the real one's answers with this script for sed."""

    def edited_scontrol(edit):
        program = tmp_path / "scontrol"
        program.write_text(f'#!/bin/sh\n{shutil.which("scontrol")} "$@" | sed -E {shlex.quote(edit)}\n')
        program.chmod(0o755)
        return f"{tmp_path}:{os.environ['PATH']}"

    return edited_scontrol


@pytest.fixture
def sbatch(slurm, tmp_path):
    """Returns a function that waits for a text in the job's output, and returns all of that."""

    def sbatch(line, *options, **variables):
        (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{line}\n")
        (output := tmp_path / "out").touch()
        slurm.start("sbatch", "--output=out", *options, "job.sh", folder=tmp_path, **variables).finish()
        return lambda text, times=1: until(lambda: (said := output.read_text()).count(text) >= times and said)

    return sbatch


def test_runs_in_one_allocation_divide_its_gpus(sbatch, tmp_path):
    runs = [("first", 1), ("second", 2, "a"), ("greedy", 2, "b"), ("heir", 3, "c")]
    line = " & ".join([*(shlex.join(command(programs.hold_gpus, *run)) for run in runs), "wait"])
    output = sbatch(line, "--nodes=2", "--gpus-per-node=2")

    def next_run(number):
        if number:
            (tmp_path / runs[number][2]).touch()
        return shown(output("shown", number + 1))[number]

    assert next_run(0)["places"] == ["n1:0"]
    second = next_run(1)
    assert second["places"] == ["n2:0", "n2:1"]
    refusal = next_run(2)
    assert re.search(r"n1 has 2 .* 1 free: GPU 0, held by 'trainer' of run \S+ \(first\)", refusal)
    assert re.search(r"n2 has 2 .* 0 free: GPU 0,1, held by 'trainer' of run \S+ \(second\)", refusal)
    os.kill(second["pid"], signal.SIGKILL)
    assert next_run(3)["places"] == ["n1:1", "n2:0", "n2:1"]


@pytest.mark.parametrize(("switch", "steps"), [("none", [None, "0"]), ("hpe_slingshot", ["0", "0"])])
def test_on_slingshot_all_workers_are_in_one_step(slurm, edited_scontrol, tmp_path, switch, steps):
    path = edited_scontrol(f"s|^(SwitchType += ).*|\\1switch/{switch}|")
    job = slurm.submit("--nodes=2", "--", *command(programs.show_steps), folder=tmp_path, PATH=path)
    assert shown(job.finish()) == [steps]


def test_every_component_of_a_heterogeneous_job_is_used(slurm, sbatch):
    line = f"exec {shlex.join(command(programs.use_every_component, 3))}"
    output = sbatch(line, "-wn1", ":", "-wn2", "--gpus-per-node=2", ":", "-wn3", "--gpus-per-node=1")
    assert shown(output("shown")) == [["n2:0", "n2:1", "n3:0"]]
    # A node that hangs is cleared by its own component's step.
    slurm.kill_tasks("n3", signal.SIGSTOP)
    slurm.nodes["n3"].drop(slurm.nodes["n1"])
    output("stopped")
    until(lambda: "shoal-agent" not in slurm.leftovers().values())


SHORT_LIMIT = "s/ TimeLimit=[^ ]+/ TimeLimit=00:00:04/"


@pytest.mark.parametrize(
    ("before", "options", "warning"),
    [
        ("exec", {"grace": 100}, "grace of 100 s: the cluster's KillWait is 60 s"),
        ("", {}, "grace of 30 s: SIGTERM ends the batch script"),
        ("srun", {"engine": "local"}, "grace of 30 s: srun kills its tasks"),
    ],
)
def test_notice_comes_before_a_time_limit_that_would_cut_the_grace(
    sbatch, edited_scontrol, before, options, warning
):
    line = f"{before} {shlex.join(command(programs.checkpoint_at_sigterm, 0, options))}\necho the end"
    said = sbatch(line, "-wn1", PATH=edited_scontrol(SHORT_LIMIT))("saved")
    assert warning in said
    assert "is about to reach its time limit" in said


@pytest.mark.parametrize(("edit", "grace"), [("", 60), ("; s/OverTimeLimit=NONE/OverTimeLimit=9/", 100)])
def test_no_notice_comes_early_without_need(slurm, sbatch, edited_scontrol, edit, grace):
    line = f"exec {shlex.join(command(programs.checkpoint_at_sigterm, 0, {'grace': grace}))}"
    output = sbatch(line, "-wn1", PATH=edited_scontrol(SHORT_LIMIT + edit))
    output("training")
    until(lambda: slurm.run("squeue", "--noheader", "--format=%M") > "0:04")
    slurm.run("scancel", slurm.job())
    assert "time limit" not in output("saved")


def test_a_job_that_its_driver_warns_is_queued_again(slurm, edited_scontrol, tmp_path):
    words = command(programs.resume_or_checkpoint, {})
    job = slurm.submit("--requeue", "--", *words, folder=tmp_path, PATH=edited_scontrol(SHORT_LIMIT))
    job.wait_for("saved")
    slurm.hurry(slurm.job())
    assert shown(job.finish())[-1] == "resumed"


@pytest.mark.slow
def test_a_real_time_limit_leaves_time_for_a_checkpoint(sbatch):
    line = f"{shlex.join(command(programs.checkpoint_at_sigterm, 10, {}))}\necho the end"
    assert "saved" in sbatch(line, "--nodes=2", "--time=1")("the end")


@pytest.mark.parametrize("cause", [[], ["--batch", "--signal=USR1"]])
def test_a_driver_under_a_submitted_script_gets_its_grace(slurm, tmp_path, cause):
    words = "sh", "-c", '"$@"; echo after', "sh", *command(programs.checkpoint_at_sigterm, 2, {})
    job = slurm.submit("--nodes=2", *["--requeue"] * bool(cause), "--", *words, folder=tmp_path)
    job.wait_for("training")
    slurm.run("scancel", *cause, slurm.job())
    job.wait_for("is pending (restart 1)" if cause else "ended as CANCELLED")
    assert shown(job.stdout) == ["training", ["saved", "n1", "n2"]]
    assert "will not get its grace" not in job.stdout


def test_times():
    assert list(map(seconds_in, ["00:01:05", "2-03:00:00", "UNLIMITED"])) == [65, 183600, float("inf")]
