"""What an open dashboard costs: CPU time on a live run, with the page closed and then open."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from playwright.sync_api import Browser, sync_playwright

from benchmarks.dashboard.browser import CHROMIUM, launch
from benchmarks.output import VERDICTS, markdown, write_json
from shoal._observe.records.runs import find_run

PARTS = ("server", "agent", "browser", "workers")
MOST_PERCENT = 2
SETTLING_SECONDS = 10


@dataclass(frozen=True)
class Row:
    """In percent of one core."""

    workers: int
    closed: dict[str, float]
    opened: dict[str, float]
    pace: str

    def words(self) -> list[str]:
        added = sum(self.opened[part] - self.closed[part] for part in PARTS if part != "workers")
        parts = [f"{self.closed[part]:.2f} → {self.opened[part]:.2f}" for part in PARTS]
        return [str(self.workers), *parts, f"{added:.2f}: {VERDICTS[added < MOST_PERCENT]}", self.pace]


@contextlib.contextmanager
def started(*arguments: str) -> Iterator[tuple[psutil.Process, str]]:
    """With its first line of output. The little that follows fits in the pipe."""
    with subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                sys.exit(f"{arguments[0]} ended before it was ready")
            yield psutil.Process(process.pid), line
        finally:
            process.terminate()


def cpu_seconds(pid: int) -> float:
    """From the process's CPU clock, since /proc counts in steps of 10 ms."""
    try:
        return time.clock_gettime((~pid << 3) | 2)
    except OSError:
        return 0


def percents(parts: dict[str, list[int]], seconds: float) -> dict[str, float]:
    before = {pid: cpu_seconds(pid) for pids in parts.values() for pid in pids}
    time.sleep(seconds)
    used = {pid: max(0, cpu_seconds(pid) - earlier) for pid, earlier in before.items()}
    return {part: 100 * sum(used[pid] for pid in pids) / seconds for part, pids in parts.items()}


def measure(browser: Browser, workers: int, steps_logged: int, seconds: float) -> Row:
    with (
        started("benchmarks.dashboard.job", str(workers), str(steps_logged)) as (job, _),
        started("shoal", "dashboard") as (server, line),
        browser.new_page(viewport={"width": 1440, "height": 900}) as page,
    ):

        def window() -> dict[str, float]:
            time.sleep(SETTLING_SECONDS)
            parts = {
                "server": [server.pid],
                "agent": [
                    child.pid for child in job.children(recursive=True) if child.name() == "shoal-agent"
                ],
                "browser": [
                    child.pid
                    for child in psutil.Process().children(recursive=True)
                    if "chrom" in child.name()
                ],
                "workers": [worker.pid for worker in find_run(None).status().latest],
            }
            assert all(parts.values()), parts
            return percents(parts, seconds)

        closed = window()
        page.goto(line.split()[-1])
        page.locator(".plot" if steps_logged else ".label").first.wait_for()
        return Row(workers, closed, window(), page.inner_text("#pace"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard", description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64], help="multiples of 4")
    parser.add_argument("--steps-logged", type=int, default=0, help="opens the page on curves of that length")
    parser.add_argument("--seconds", type=float, default=40, help="for each measurement")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    arguments = parser.parse_args()
    if any(workers < 4 or workers % 4 for workers in arguments.workers) or arguments.seconds <= 0:
        parser.error("--workers takes multiples of 4, and --seconds a positive number")
    if not CHROMIUM:
        parser.error("there is no chromium on PATH")
    rows = []
    with sync_playwright() as playwright, launch(playwright) as browser:
        for workers in arguments.workers:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                os.environ["SHOAL_RUNS_DIR"] = folder
                rows.append(measure(browser, workers, arguments.steps_logged, arguments.seconds))
    print("Percent of one core, with a blank tab → with the page open\n")
    heading = ["Workers", *map(str.title, PARTS[:3]), "All workers", f"Added (under {MOST_PERCENT})", "Page"]
    print(*markdown([heading, *(row.words() for row in rows)]), sep="\n")
    if arguments.json:
        write_json(arguments.json, rows)


if __name__ == "__main__":
    main()
