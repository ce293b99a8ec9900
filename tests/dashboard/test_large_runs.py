"""The doctor, status and the dashboard on runs that are multiplied from a small real one."""

import json
import re
import sys

import pytest
from dashboards import refresh, settled

from benchmarks.dashboard.multiplied import CASES, LargeRun, Seed
from shoal._apps.dashboard.query import Query
from shoal._apps.dashboard.viewer import Viewer
from shoal._cli import main
from shoal._observe.records.runs import Run
from shoal._observe.records.state import Process

ONE_SCREEN = 30
RANKS = 256  # of which the odd one is 207, on n26


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    return Seed(tmp_path_factory.mktemp("seed"))


@pytest.fixture
def large(seed, tmp_path, request):
    def large(case, ranks=RANKS, **options):
        run, folder = LargeRun(seed, case, ranks), tmp_path / f"{case}-{ranks}"
        run.write(folder, **options)
        answering = run.answering(folder)
        answering.__enter__()
        request.addfinalizer(lambda: answering.__exit__(None, None, None))
        return str(folder)

    return large


@pytest.fixture
def shoal_says(capsys):
    def shoal_says(*words, code=0):
        assert main(words) == code
        return "".join(capsys.readouterr())

    return shoal_says


def lines_run_by(work):
    count, earlier = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("case", CASES)
def test_the_work_grows_no_faster_than_the_ranks(large, shoal_says, monkeypatch, case):
    monkeypatch.setattr(Process, "__eq__", lambda one, other: one is other)  # so that searches of lists count

    def work_for(ranks):
        folder = large(case, ranks, with_files=False)

        def look():
            for command in "doctor", "status", "summary":
                shoal_says(command, folder)
            Viewer(Run.at(folder)).answer(Query(look=True))

        return lines_run_by(look)

    work_for(8)  # imports and caches
    small, middle, big = map(work_for, (32, 64, 128))
    assert big - middle < 2.1 * (middle - small)


@pytest.mark.parametrize(
    ("case", "verdict", "first_group", "first_row"),
    [
        (
            "late-rank",
            r"trainer\[207\] is computing .* that trainer\[0-206,208-255\] wait in",
            "> trainer[207] (",
            "trainer[0-255] 32 hosts",
        ),
        (
            "all-different",
            r"trainer\[0-255\] are at 256 different places",
            "  trainer[0] (",
            "trainer[0-255] 32 hosts",
        ),
        (
            "lost-host",
            r"trainer\[200-207\] failed in step",
            "> trainer[200-207] on n26 was lost",
            "trainer[200-207] n26 - dead",
        ),
        (
            "all-dead",
            "No worker is in a call",
            "  trainer[207] (pid 100207) was killed by SIGSEGV",
            "trainer[207] n26 100207 dead",
        ),
        ("starting", r"trainer\[207\] is importing", "> trainer[207] (", "trainer[207] n26 100207 importing"),
        ("ring", r"Deadlock: .*; and 250 more\.", "> trainer[0-255]", "trainer[0-255] 32 hosts"),
        ("chain", r"trainer\[207\] is blocked", "  trainer[207] (", "trainer[0-255] 32 hosts"),
        (
            "pool",
            r"In pool 'sampler', sampler\[0\] has been .* goes for sampler\[1-255\]",
            "> sampler[0-255]",
            "sampler[0-255] 32 hosts",
        ),
        (
            "ended",
            r"The run was ended .* trainer\[207\] .* has not reached",
            "> trainer[207] (",
            "trainer[0-255] 32 hosts",
        ),
    ],
)
def test_one_screen_leads_with_what_is_wrong(large, shoal_says, case, verdict, first_group, first_row):
    folder = large(case, with_files=False)
    report, status = (shoal_says(command, folder).splitlines() for command in ("doctor", "status"))
    assert re.match(f"Verdict: {verdict}", report[0])
    assert next(line for line in report if re.match(r"[> ] \w+\[", line)).startswith(first_group)
    assert " ".join(status[2].split()).startswith(first_row)
    assert max(len(report), len(status)) <= ONE_SCREEN
    assert max(map(len, report + status)) < 500


def test_options_give_what_was_left_out(large, shoal_says):
    folder = large("all-dead")
    assert "240 more workers, 240 of them dead. --mesh, --rank and --host" in shoal_says("status", folder)
    assert shoal_says("status", folder, "--all").count("was killed") == RANKS
    assert re.findall(r"trainer\[(\d+)", shoal_says("status", folder, "--host", "n3")) == list(
        map(str, range(16, 24))
    )
    assert "trainer[99] (pid" in shoal_says("doctor", folder, "--rank", "99")
    assert len(json.loads(shoal_says("doctor", folder, "--host", "n3", "--json"))["workers"]) == 8
    assert set(re.findall(r"trainer\[(\d+)", shoal_says("logs", folder, "--host", "n1"))) == set("01234567")
    trace = json.loads(shoal_says("trace", folder, "--rank", "99", "-o", "-"))["traceEvents"]
    lanes = {event["args"]["name"].split()[0] for event in trace if event["name"] == "thread_name"}
    assert lanes == {"driver", "trainer[99]"}
    error = shoal_says("status", folder, "--host", "n99", code=2)
    assert "no such worker, only trainer[0-255], on n1, n2, n3, n4, and 28 more" in error


def test_a_rank_that_is_far_slower_frozen_or_scattered_has_a_short_row_of_its_own(seed, tmp_path, shoal_says):
    run = LargeRun(seed, "late-rank", RANKS)
    workers = [worker for host in run.answer["hosts"] for worker in host["workers"]]
    workers[77]["seconds"] = 4000
    workers[99]["process_state"] = "T"
    for worker in workers[::2]:
        worker["phase"] = "idle"
    run.write(folder := tmp_path / "run", with_files=False)
    with run.answering(folder):
        rows = [" ".join(row.split()) for row in shoal_says("status", str(folder)).splitlines()[2:]]
    assert rows[0].startswith("trainer[99] n13 100099 running (frozen)")
    assert rows[1].startswith("trainer[77] n10 100077 running 1 h 6 min")
    assert rows[2].startswith("trainer[1,3,5,7,9,11,13,15 and 118 more] 32 hosts - running 6 min")
    assert len(rows) == 4


def test_the_usage_of_many_hosts_is_summed_and_its_history_is_bounded(large):
    viewer = Viewer(Run.at(large("late-rank", 8 * 40)))
    first = viewer.answer(Query(look=True))["overview"]
    assert first["meshes"][1]["usage"][-1] == (40 * 7.5, 40 * 2**37, 40 * 96)
    assert (first["gpus"]["count"], first["gpus"]["cells"][-1][:2]) == (320, ["n40", 7])
    for _ in range(70):
        viewer._usage.update(viewer._seen.run, viewer._seen.state)
    assert 30 <= len(viewer._usage.of_mesh("trainer")) <= 60


@pytest.mark.slow
def test_the_page_shows_the_one_late_rank_and_goes_to_any(large, serve, visit, expect):
    ranks = 10240
    dashboard, odd = serve(large("late-rank", ranks)), ranks * 4 // 5 + 3
    page = settled(visit(dashboard))
    expect(page.locator("#findings li").first).to_contain_text(f"Unlike most, trainer[{odd}] is computing")
    expect(page.locator("#details h2")).to_have_text(f"trainer[{odd}]")
    for marked in page.locator(".cell.marked"), page.locator(".label.marked"):
        expect(marked).to_have_count(1)
        expect(marked).to_have_attribute("data-origin", str(odd + 1))
        expect(marked).to_be_in_viewport()
    page.locator(".cell.marked").hover()
    expect(page.locator("#tooltip")).to_contain_text(f"trainer[{odd}] on n{odd // 8 + 1}")
    assert page.locator(".cell").count() <= 1 + 2 * 640
    assert len(dashboard.request("/data?look=1")[1]) < 40_000 + 10 * ranks

    for typed, rank in ("trainer[1234]", 1234), ("77", 77), ("n200", 1592):
        page.fill("#finder", typed)
        page.keyboard.press("Enter")
        expect(page.locator(".label.chosen")).to_have_text(f"trainer[{rank}]")
        expect(page.locator("#log")).to_contain_text("forward")
        expect(page.locator("#details h2")).to_have_text(f"trainer[{rank}]")
    page.fill("#finder", "")
    page.keyboard.type("was\n")
    assert "no such rank" in page.locator("#finder").evaluate("box => box.validationMessage")
    refresh(page)
    expect(page.locator("#follow")).to_have_attribute("aria-pressed", "true")  # those keys moved nothing
