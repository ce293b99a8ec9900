"""A real SLURM cluster on test hosts: slurmctld and munge on the login host, and a slurmd on each node."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import testbed

# Each node's CPUs and GPUs, neither of which need exist.
NODES = {"n1": (4, 2), "n2": (4, 2), "n3": (2, 1)}

_CONFIGURATION = """\
ClusterName=shoal
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
# This one signals every process of a job, and needs no cgroup.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
GresTypes=gpu
ReturnToService=2
KillWait=60
# As on many clusters, and neither may end a run.
KillOnBadExit=1
WaitTime=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def until(condition):
    while not (value := condition()):
        time.sleep(0.05)
    return value


class Command:
    """A program on the login host, in a session of its own, as a shell would start it."""

    def __init__(self, words, folder, variables):
        self._files = [tempfile.TemporaryFile("ab+") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, words)),
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            start_new_session=True,
        )

    stdout = property(lambda self: self._read(0))
    stderr = property(lambda self: self._read(1))

    def wait_for(self, text, times=1):
        while True:
            has_ended, said = self.process.poll() is not None, self.stdout + self.stderr
            if said.count(text) >= times:
                return
            assert not has_ended, said
            time.sleep(0.02)

    def finish(self, code=0):
        assert self.process.wait() == code, self.stdout + self.stderr
        return self.stdout

    def close(self):
        self.process.kill()
        self.process.wait()
        print(self.stdout, self.stderr)  # which pytest shows if the test has failed
        for file in self._files:
            file.close()

    def _read(self, which):
        return os.pread(self._files[which].fileno(), 2**24, 0).decode(errors="replace")


class SlurmCluster(contextlib.ExitStack):
    def __enter__(self):
        testbed.need("nft", "munged", "slurmctld", "slurmd", "srun")
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            # Not pytest's folder, since a socket's path must be short.
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shoal-slurm-")))
            hosts = self.enter_context(testbed.Testbed(len(NODES)))
            self.login, self.nodes = hosts.login, {node.name: node for node in hosts.nodes}
            self._daemons, self._commands = {}, []
            self._configure()
            self._start_daemons()
            undo.pop_all()
        return self

    @property
    def variables(self):
        ours = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "CUDA_VISIBLE_DEVICES", "PYTHONUNBUFFERED")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        # A host daemon that is killed leaves its folder behind.
        return kept | {"SLURM_CONF": str(self.folder / "slurm.conf"), "TMPDIR": str(self.folder)}

    def run(self, *command):
        """On the login host."""
        return self.login.run(*map(str, command), env=self.variables, stdout=subprocess.PIPE).stdout.strip()

    def start(self, *words, folder, **variables):
        self._commands.append(Command([*self.login.prefix, *words], folder, self.variables | variables))
        return self._commands[-1]

    def submit(self, *arguments, **options):
        return self.start(sys.executable, "-m", "shoal", "submit", *arguments, **options)

    def job(self):
        """The id of the oldest one in the queue."""
        return until(lambda: self.run("squeue", "--noheader", "--sort=i", "--format=%i")).split()[0]

    def hurry(self, job):
        """Once it has been queued again, spares it SLURM's two minutes of waiting."""
        until(lambda: self.run("squeue", "--noheader", f"--jobs={job}", "--format=%T") == "PENDING")
        # Within the second in which it ended, a node would take the new start for the old one.
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+1")

    def leftovers(self):
        """The processes on all hosts, other than the daemons."""
        daemons = {daemon.pid for daemon in self._daemons.values()}
        found = []
        for machine in self.login, *self.nodes.values():
            for pid in set(machine.processes()) - daemons:
                with contextlib.suppress(OSError):
                    found.append((pid, Path(f"/proc/{pid}/comm").read_text().strip()))
        return {pid: name for pid, name in found if name != "slurmscriptd"}

    def kill_tasks(self, node, number=signal.SIGKILL):
        """All that jobs run there."""
        there = self.nodes[node].processes()
        for pid, name in self.leftovers().items():
            if pid in there and not name.startswith("slurm"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def clear(self):
        """Ends every command and job."""
        while self._commands:
            self._commands.pop().close()
        for node in self.nodes.values():
            node.mend()
        if jobs := self.run("squeue", "--noheader", "--format=%i").split():
            self.run("scancel", "--quiet", *jobs)
        while self.run("squeue", "--noheader"):
            for node in self.nodes:
                self.kill_tasks(node)
            time.sleep(0.05)
        for pid in self.leftovers().keys() & self.login.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _configure(self):
        self.folder.chmod(0o755)
        for name in "state", *NODES:
            (self.folder / name).mkdir()
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        for index, device in enumerate(["/dev/null", "/dev/zero"]):  # SLURM makes masks only for devices
            (self.folder / f"gpu{index}").symlink_to(device)
        nodes, gpus = [], []
        for name, (cpus, count) in NODES.items():
            nodes.append(f"NodeName={name} NodeAddr={self.nodes[name].address} CPUs={cpus} Gres=gpu:{count}")
            for index in range(count):
                gpus.append(f"NodeName={name} Name=gpu File={self.folder}/gpu{index}\n")
        text = _CONFIGURATION.format(folder=self.folder, login=self.login.address, nodes="\n".join(nodes))
        (self.folder / "slurm.conf").write_text(text)
        (self.folder / "gres.conf").write_text("".join(gpus))

    def _start_daemons(self):
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        socket = self.folder / "munge.socket"
        self._start(self.login, "munged", "--foreground", "--force", f"--socket={socket}", *files)
        self._wait_for(socket.exists)
        self._start(self.login, "slurmctld", "-D")
        self._wait_for(lambda: "Running as primary" in (self.folder / "log").read_text())
        for node in self.nodes.values():
            self._start(node, "slurmd", "-D", "-N", node.name)
        idle = "sinfo", "--noheader", "--partition=main", "--states=idle", "--format=%D %t"
        self._wait_for(lambda: self.run(*idle) == f"{len(NODES)} idle")

    def _start(self, machine, *command):
        with (self.folder / "log").open("a") as log:
            daemon = subprocess.Popen(
                [*machine.prefix, *command],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._daemons[machine.name, command[0]] = daemon
        self.callback(daemon.wait)
        self.callback(daemon.kill)

    def _wait_for(self, condition):
        while not condition():
            assert all(one.poll() is None for one in self._daemons.values()), (
                self.folder / "log"
            ).read_text()
            time.sleep(0.05)
