"""The doctor, status and the dashboard on large runs, which are multiplied from a small real one.

A stand-in for the agent answers at once, so the times leave out gathering from the hosts.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.dashboard.__main__ import cpu_seconds, started
from benchmarks.dashboard.browser import CHROMIUM, launch
from benchmarks.dashboard.multiplied import CASES, RANKS_TO_A_HOST, LargeRun, Seed
from benchmarks.output import markdown

PAGE_CASES = ("late-rank", "lost-host", "pool")
REFRESHES = 3


def command_figures(command: str, folder: Path) -> list[str]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    used, began = cpu(), time.monotonic()
    text = subprocess.check_output([sys.executable, "-m", "shoal", command, str(folder)], text=True)
    return [f"{time.monotonic() - began:.2f} ({cpu() - used:.2f})", str(text.count("\n"))]


def page_figures(browser: Browser, folder: Path, picture: Path | None) -> list[str]:
    """Of the quickest of a few refreshes, each from the click until the page has been laid out."""
    with (
        started("shoal", "dashboard", str(folder)) as (server, line),
        browser.new_page(viewport={"width": 1440, "height": 900}) as page,
    ):
        page.goto(line.split()[-1])
        page.locator(".label").first.wait_for()
        refreshes = []
        for _ in range(REFRESHES):
            page.wait_for_selector("body[aria-busy=false]", state="attached")
            used, began = cpu_seconds(server.pid), time.monotonic()
            with page.expect_response(re.compile("look=1")) as response:
                page.dispatch_event("#refresh", "click")
            page.wait_for_selector("body[aria-busy=false]", state="attached")
            refreshes.append((time.monotonic() - began, cpu_seconds(server.pid) - used))
        if picture:
            page.screenshot(path=picture)
        seconds, used = min(refreshes)
        size, cells = len(response.value.body()), page.locator(".cell").count()
        return [
            f"{size / 1024:,.0f}",
            f"{seconds:.2f}",
            f"{used:.2f}",
            f"{cells:,}",
            page.inner_text("#pace"),
        ]


def large_runs(
    seed: Seed, cases: list[str], sizes: list[int], scratch: Path
) -> Iterator[tuple[str, int, Path]]:
    for case in cases:
        for ranks in sizes:
            run = LargeRun(seed, case, ranks)
            with tempfile.TemporaryDirectory(dir=scratch) as parent:
                run.write(
                    folder := Path(parent, f"{case}-{ranks}"), with_files=case in (*PAGE_CASES, "ended")
                )
                with run.answering(folder):
                    yield case, ranks, folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard.large", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 10240], help="multiples of 8, from 64")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pictures", type=Path, help="a folder for screenshots")
    arguments = parser.parse_args()
    if any(ranks < 64 or ranks % RANKS_TO_A_HOST for ranks in arguments.ranks):
        parser.error("--ranks takes multiples of 8, from 64")
    if not CHROMIUM:
        parser.error("there is no chromium on PATH")
    commands = [["Case", "Ranks", "Doctor, s (CPU)", "Lines", "Status, s (CPU)", "Lines"]]
    pages = [["Case", "Ranks", "A refresh, KiB", "Seconds", "The server's CPU", "Cells", "Page"]]
    with (
        tempfile.TemporaryDirectory() as scratch,
        sync_playwright() as playwright,
        launch(playwright) as browser,
    ):
        seed = Seed(Path(scratch, "seed"))
        for case, ranks, folder in large_runs(seed, arguments.cases, arguments.ranks, Path(scratch)):
            about = [CASES[case][0], f"{ranks:,}"]
            commands.append([*about, *command_figures("doctor", folder), *command_figures("status", folder)])
            if case in PAGE_CASES:
                picture = arguments.pictures and arguments.pictures / f"{folder.name}.png"
                pages.append([*about, *page_figures(browser, folder, picture)])
    print(*markdown(commands), "", *markdown(pages), sep="\n")


if __name__ == "__main__":
    main()
