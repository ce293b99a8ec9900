"""A trial's program: `python -m benchmarks.serving.trial SYSTEM WORKLOAD RESULT_FILE`."""

import importlib
import sys

from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.serving import pools, queues
from benchmarks.serving.workloads import SYSTEMS, WORKLOADS


def run(system_name: str, name: str) -> Outcome:
    try:
        system = importlib.import_module(SYSTEMS[system_name])
    except ModuleNotFoundError as error:
        return Outcome("missing", str(error))
    with system.started(WORKLOADS[name].is_on_hosts) as running:
        match name:
            case "pool":
                return pools.calls(running.pool(pools.Member, pools.MEMBERS))
            case "hang":
                return pools.one_hang(running.cluster)
            case "open":
                return pools.open_calls(running.cluster)
            case "driver-bytes":
                return queues.drivers_traffic(running.queue())
            case _:
                return queues.items(running.queue())


def main(system: str, name: str, result_file: str) -> None:
    with saving_failure(result_file):
        run(system, name).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
