"""The child process of one trial: `python -m benchmarks.growth.driver FACTOR CASE RESULT_FILE`."""

import sys

import shoal
from benchmarks.growth.cases import CASES
from benchmarks.outcomes import Outcome, failure
from benchmarks.timing import median_seconds


def main(factor: str, name: str, result_file: str) -> None:
    _, usual, make = CASES[name]
    try:
        with shoal.start() as cluster:
            outcome = Outcome("ok", values=[median_seconds(make(cluster, usual * int(factor))) * 1e3])
    except Exception as error:
        outcome = failure(error)
    outcome.save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
