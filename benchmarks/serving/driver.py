"""The child process of one trial. It makes test hosts if the workload needs them, and runs `trial`."""

import sys

from benchmarks.serving import trial
from benchmarks.serving.workloads import WORKLOADS


def main(system: str, name: str, result_file: str) -> int:
    if not WORKLOADS[name].is_on_hosts:
        trial.main(system, name, result_file)
        return 0
    from benchmarks.hosts.driver import under_ray, under_shoal

    command = [sys.executable, "-m", trial.__name__, system, name, result_file]
    if system == "shoal":
        return under_shoal(command, other_hosts=2)
    return under_ray(command, f"--object-store-memory={1 << 30}", cpus=(4, 4))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
