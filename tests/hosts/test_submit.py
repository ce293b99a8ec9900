"""`shoal submit`, on a real SLURM cluster. test_slurm.py has the jobs that run meshes."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from scripting import script_of
from slurm_cluster import until

from shoal._cli import main

WORDS = [
    "it's",
    '"so"',
    "$HOME `id` $(id)",
    "100%j",
    "a\nb\r\n#SBATCH --hold",
    "",
    "\\n {x} *",
    "é\udcff",
    "--",
]
NAME = 'my "run" \\ #1 it\'s 100%j $HOME'


def patient():
    """Says so at SIGTERM and then ends, and ends at once when it has been restarted."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("start", os.environ.get("SLURM_RESTART_COUNT", 0), flush=True)
    if "SLURM_RESTART_COUNT" in os.environ:
        sys.exit(7)
    signal.sigwait([signal.SIGTERM])
    print("checkpoint")


@pytest.mark.parametrize("requeue", [[], ["--requeue"]])
def test_text_stays_text(slurm, tmp_path, requeue):
    folder = tmp_path / "50%j of $it"
    folder.mkdir()

    def program():
        print(json.dumps([os.environ["SLURM_JOB_NAME"], *sys.argv[1:]]))

    arguments = [*requeue, "--name", NAME, "--", sys.executable, "-c", script_of(program), *WORDS]
    output = slurm.submit(*arguments, folder=folder, SBATCH_JOB_NAME="inherited").finish()
    assert json.loads(output) == [NAME, *WORDS]


def test_a_dry_run_prints_a_script_that_sbatch_takes(slurm, tmp_path):
    shape = ["--nodes=2", "--gpus-per-node=2", "--cpus-per-node=3", "--time=90", "--partition=urgent"]
    extras = ["--account=lab", "--name", NAME, "--sbatch=--hold", "--sbatch", "comment=a b"]
    script = slurm.submit("--dry-run", *shape, *extras, "--", "true", folder=tmp_path).finish()
    assert slurm.run("squeue", "--noheader") == ""

    (tmp_path / "job.sh").write_text(script)
    slurm.start("sbatch", "job.sh", folder=tmp_path).finish()
    asked = slurm.run("squeue", "--noheader", "--format=%D|%C|%l|%P|%a|%j|%r|%k|%b").split("|")
    assert asked[:-1] == ["2", "6", "1:30:00", "urgent", "lab", NAME, "JobHeldUser", "a b"]
    assert asked[-1].endswith("gpu:2")


@pytest.mark.parametrize(("ending", "code"), [("exit 3", 3), ("kill -9 $$", 137)])
def test_it_exits_with_the_jobs_code(slurm, tmp_path, ending, code):
    script = f"echo out; echo err >&2; {ending}"
    command = slurm.submit("--sbatch=output=log-%j", "--", "sh", "-c", script, folder=tmp_path)
    assert command.finish(code) == "out\nerr\n"
    assert f"ended as FAILED, with code {code}" in command.stderr


def test_a_pending_job_says_why_and_outlives_ctrl_c(slurm, tmp_path):
    hog = slurm.submit(
        "--detach", "--nodes=3", "--sbatch=exclusive", "sleep", "600", folder=tmp_path
    ).finish()
    assert hog == f"{slurm.job()}\n"
    command = slurm.submit("touch", "ran", folder=tmp_path)
    command.wait_for("is pending: the nodes that it needs are busy (Resources)")
    command.process.send_signal(signal.SIGINT)
    command.finish(130)
    assert f"To cancel it: scancel {int(hog) + 1}" in command.stderr
    slurm.run("scancel", int(hog))
    until((tmp_path / "ran").exists)


def test_a_refusal_is_shown(slurm, tmp_path):
    command = slurm.submit("--partition=absent", "true", folder=tmp_path)
    command.finish(1)
    assert "invalid partition specified: absent" in command.stderr
    assert "sbatch did not queue the job" in command.stderr


def test_a_job_that_is_warned_of_its_time_limit_is_queued_again(slurm, tmp_path):
    command = slurm.submit("--requeue", "--", sys.executable, "-c", script_of(patient), folder=tmp_path)
    command.wait_for("start 0")
    slurm.run("scancel", "--batch", "--signal=USR1", slurm.job())
    command.wait_for("is pending (restart 1)")
    slurm.hurry(slurm.job())
    lines = command.finish(7).splitlines()
    assert [line for line in lines if "slurmstepd" not in line] == ["start 0", "checkpoint", "start 1"]


@pytest.mark.slow
def test_slurm_gives_that_warning(slurm, tmp_path):
    """It looks at time limits twice a minute."""
    command = slurm.submit(
        "--requeue", "--time=1", "--", sys.executable, "-c", script_of(patient), folder=tmp_path
    )
    command.wait_for("is pending (restart 1)")
    assert "checkpoint" in command.stdout


def test_a_cancelled_job_is_not_queued_again(slurm, tmp_path):
    command = slurm.submit("--requeue", "--", sys.executable, "-c", script_of(patient), folder=tmp_path)
    command.wait_for("start 0")
    slurm.run("scancel", slurm.job())
    assert command.process.wait() != 0
    assert "checkpoint" in command.stdout
    assert "ended as CANCELLED" in command.stderr


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--name=a\nb", "must be one line of text"),
        ("--sbatch=-w n1", "takes one long option"),
        ("--sbatch=--mem 4G", "takes one long option"),
        ("--sbatch=array=1-4", "add --detach"),
    ],
)
def test_bad_options(option, complaint, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["submit", option, "--", "true"]) == 2
    assert complaint in capsys.readouterr().err


def test_flags_after_the_command_are_its_own(capfd):
    assert main(["submit", "--dry-run", "train", "--nodes", "3", "--", "--time"]) == 0
    script = capfd.readouterr().out
    assert "--nodes=1" in script
    assert "train --nodes 3 -- --time" in script
    assert main(["submit", "--dry-run", "--"]) == 2
    assert "give a command" in capfd.readouterr().err


def test_without_slurm(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["submit", "true"]) == 1
    assert "could not run sbatch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "code", "errors"),
    [(["sh", "-c", "echo own >&2; kill -9 $$"], 137, "own\n"), (["absent"], 127, ".*absent: not found\n")],
)
def test_a_script_that_is_slower_than_its_command_adds_nothing(capfd, tmp_path, words, code, errors):
    assert main(["submit", "--dry-run", "--", *words]) == 0
    (tmp_path / "job.sh").write_text(capfd.readouterr().out)
    (tmp_path / "slowly.sh").write_text("trap 'sleep 0.02' DEBUG")
    variables = os.environ | {"BASH_ENV": str(tmp_path / "slowly.sh")}
    job = subprocess.run(["bash", tmp_path / "job.sh"], env=variables, capture_output=True, text=True)
    assert job.returncode == code
    assert re.fullmatch(errors, job.stderr), job.stderr
