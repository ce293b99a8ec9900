"""The child process of one trial. It makes the test hosts, and runs `trial` on the first of them."""

import json
import os
import subprocess
import sys

import plain_engine
import psutil
from ray_cluster import RayCluster
from testbed import Testbed

from benchmarks.hosts.workloads import CONTESTS, MEGABITS, SIZES
from benchmarks.outcomes import Outcome

PROCESS_BYTES = 32 * 2**20  # a worker or a host daemon takes less
RAY_SETTINGS = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
RAY_VARIABLES = {"RAY_AUTH_MODE": "disabled"}  # spares each call the check of a token


def under_ray(trial: list[str], *options: str, cpus: tuple[int, int] = (0, 1)) -> int:
    with RayCluster(2) as cluster:
        head, other = cluster.nodes
        cluster.start(
            head, f"--system-config={json.dumps(RAY_SETTINGS)}", *options, cpus=cpus[0], **RAY_VARIABLES
        )
        cluster.start(other, *options, cpus=cpus[1], **RAY_VARIABLES)
        return subprocess.call([*cluster.on(head, **RAY_VARIABLES), *trial])


def under_shoal(trial: list[str], other_hosts: int, *, is_shaped: bool = False) -> int:
    with Testbed(other_hosts) as bed:
        if is_shaped:
            bed.shape(MEGABITS)
        hosts = json.dumps({node.name: node.prefix for node in bed.nodes})
        return subprocess.call([*bed.login.prefix, *trial], env=os.environ | {"TEST_HOSTS": hosts})


def main(system: str, name: str, result_file: str) -> int:
    del os.environ["GLOO_SOCKET_IFNAME"]  # the other suites keep gloo on loopback
    trial = [sys.executable, "-m", "benchmarks.hosts.trial", system, name, result_file]
    size = SIZES.get(name)
    if size and (needed := (size.ranks + size.hosts) * PROCESS_BYTES) > psutil.virtual_memory().available:
        Outcome("skipped", f"it may need {needed / 2**30:.1f} GiB of free memory").save(result_file)
        return 0
    if size:
        return under_shoal(trial, size.hosts)
    if system == "ray":
        return under_ray(trial)
    contest = CONTESTS[name]
    if system == "shoal-no-tls":
        os.environ["PYTHONPATH"] = os.pathsep.join([plain_engine.WITHOUT_TLS, os.environ["PYTHONPATH"]])
    os.environ["SHOAL_ENCRYPT_WEIGHTS"] = "" if contest.encrypts_weights and system != "shoal-no-tls" else "0"
    return under_shoal(trial, contest.setup.sources + contest.setup.targets - 1, is_shaped=contest.is_shaped)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
