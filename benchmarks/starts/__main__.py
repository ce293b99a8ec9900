"""Times the start of workers: plain, in a cached environment beside Ray's, and with torch preloaded."""

import os
import subprocess
import sys
import tempfile

from benchmarks.options import parse_arguments
from benchmarks.outcomes import take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.starts import report
from benchmarks.starts.ways import PACKAGES, WAYS, WORKLOAD


def main() -> int:
    arguments = parse_arguments("benchmarks.starts", __doc__, WAYS, [WORKLOAD], timeout=600)
    runner = Runner("benchmarks.starts.driver", ["ray"], arguments.timeout)
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        if {"environment", "ray"} & set(arguments.systems):  # trials have no network
            download = ["pip", "download", "--quiet", "--only-binary=:all:", "--dest", folder, *PACKAGES]
            if code := subprocess.call([sys.executable, "-m", *download]):
                return code
        os.environ.update(
            UV_FIND_LINKS=folder,
            UV_OFFLINE="1",
            UV_CACHE_DIR=os.path.join(folder, "cache"),
            SHOAL_ENVIRONMENTS_DIR=os.path.join(folder, "environments"),
        )
        rows = report.rows_of(take_turns(runner.run, WORKLOAD, arguments.systems, arguments.trials))
    print(report.table(rows))
    write_json(arguments.json, rows, isolation=runner.isolation, packages=" ".join(PACKAGES))
    return int(any(row.seconds.status != "ok" for row in rows if row.way != "ray"))


if __name__ == "__main__":
    sys.exit(main())
