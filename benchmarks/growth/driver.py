"""The child process of one trial: `python -m benchmarks.growth.driver FACTOR CASE RESULT_FILE`."""

import sys

import shoal
from benchmarks.growth.cases import CASES
from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.timing import median_seconds


def main(factor: str, name: str, result_file: str) -> None:
    _, usual, make = CASES[name]
    with saving_failure(result_file), shoal.start() as cluster:
        Outcome("ok", values=[median_seconds(make(cluster, usual * int(factor))) * 1e3]).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
