"""The child process of one trial. It makes the hosts, runs `trial` on another, and counts its open files."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import psutil
from cgroups import Cgroup
from testbed import Machine, Testbed

from benchmarks.outcomes import Outcome
from benchmarks.scale.workloads import FIGURES, NO_RESERVING, OPEN_FILES, RANKS_PER_HOST, host_names
from shoal._engines.hosts.registry import daemon_command

HOSTS_PER_PROCESS = 32
HOST_BYTES = {"real": 128 * 2**20, "simulated": 6 * 2**20}  # with its workers, it takes less
FILE_COUNT_SECONDS = 0.02
HEAD_START_SECONDS = 1

# Agents look through /proc at each exit, where they should find about as much as on a host of their own.
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


def groups_of(kind: str, names: list[str]) -> list[list[str]]:
    """The hosts that share a process. The first host has its own, since it is the one to be killed."""
    size = 1 if kind == "real" else HOSTS_PER_PROCESS
    return [names[:1], *(names[start : start + size] for start in range(1, len(names), size))]


@contextlib.contextmanager
def one_share_of_cpu() -> Iterator[Callable[[], None] | None]:
    """Gives the way into a control group. Without one, the driver waits behind thousands of processes."""
    try:
        group = Cgroup("cpu")
    except OSError as error:
        print(f"The hosts compete with the driver one by one: {error}", file=sys.stderr)
        yield None
        return
    with contextlib.closing(group):
        yield group.join


def start_hosts(
    kind: str, names: list[str], machine: Machine, prepare: Callable[[], None] | None
) -> subprocess.Popen[bytes]:
    simulated = [
        "env",
        f"LD_PRELOAD={NO_RESERVING}",
        sys.executable,
        "-m",
        "benchmarks.scale.daemons",
        *names,
    ]
    command = daemon_command(names[0]) if kind == "real" else simulated
    stand_in_gpus = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(RANKS_PER_HOST)))}
    return subprocess.Popen(
        [*machine.prefix, *OWN_PROCESSES, *command],
        stdin=subprocess.PIPE,
        env=os.environ | stand_in_gpus,
        preexec_fn=prepare,
    )


def limit_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))


def run_trial(command: list[str], daemons: list[subprocess.Popen[bytes]]) -> dict[str, float]:
    """The trial prints how to join, then its agent's pid, and at the end its figures."""
    trial = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=limit_open_files)
    join_config, agent = trial.stdout.readline(), int(trial.stdout.readline())
    most = {"files": 0, "agent's files": 0}

    def count_files(until: float) -> None:
        while trial.poll() is None and time.monotonic() < until:
            for figure, pid in zip(most, (trial.pid, agent), strict=True):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    most[figure] = max(most[figure], len(os.listdir(f"/proc/{pid}/fd")))
            if any(daemon.poll() for daemon in daemons[1:]):
                sys.exit("a host has failed")
            time.sleep(FILE_COUNT_SECONDS)

    for daemon in daemons:
        with daemon.stdin:
            daemon.stdin.write(join_config)
        if daemon is daemons[0]:  # so that it is the first to be given children
            count_files(until=time.monotonic() + HEAD_START_SECONDS)
    count_files(until=float("inf"))
    if trial.returncode:
        sys.exit(trial.returncode)
    return json.loads(trial.stdout.readlines()[-1]) | most


def main(kind: str, hosts: str, result_file: str) -> None:
    names = host_names(int(hosts))
    if (needed := len(names) * HOST_BYTES[kind]) > psutil.virtual_memory().available:
        Outcome("skipped", f"it may need {needed / 2**30:.1f} GiB of free memory").save(result_file)
        return
    groups = groups_of(kind, names)
    with one_share_of_cpu() as join, Testbed(len(groups)) as bed:
        daemons = [
            start_hosts(kind, group, machine, join) for group, machine in zip(groups, bed.nodes, strict=True)
        ]
        trial = [sys.executable, "-m", "benchmarks.scale.trial", kind, hosts, str(daemons[0].pid)]
        figures = run_trial([*bed.login.prefix, *trial], daemons)
    Outcome("ok", values=[figures[name] for name in FIGURES]).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
