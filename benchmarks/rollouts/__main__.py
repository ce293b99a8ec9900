"""Times asynchronous RL against synchronous, with simulated engines, and a turn's CPU time against Ray's."""

import os
import sys

from benchmarks import report
from benchmarks.options import parse_arguments
from benchmarks.outcomes import Outcome, take_turns
from benchmarks.output import write_json
from benchmarks.rollouts import workloads
from benchmarks.rollouts.workloads import SYSTEMS, WORKLOADS
from benchmarks.runner import Runner


def main() -> int:
    arguments = parse_arguments("benchmarks.rollouts", __doc__, SYSTEMS, WORKLOADS, timeout=480, trials=1)
    if workloads.NEED_A_TOKENIZER.intersection(arguments.workloads):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(workloads.TOKENIZER, allow_patterns=["config.json", "tokenizer*.json"])
        os.environ[workloads.TOKENIZER_VARIABLE] = folder  # since trials have no network
    runner = Runner("benchmarks.rollouts.driver", {"ray"}, arguments.timeout)

    def run(system: str, name: str) -> Outcome:
        return runner.run(system, name) if system == "shoal" or name in workloads.ON_RAY else Outcome("n/a")

    rows: list[report.Row] = []
    for name in arguments.workloads:
        rows += report.rows_of(
            name, WORKLOADS[name], take_turns(run, name, arguments.systems, arguments.trials)
        )
    print(report.table(rows))
    write_json(arguments.json, rows, isolation=runner.isolation)
    return int(any(row.cells["shoal"].status != "ok" for row in rows if "shoal" in row.cells))


if __name__ == "__main__":
    sys.exit(main())
