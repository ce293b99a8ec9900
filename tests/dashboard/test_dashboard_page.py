"""The page, in Chromium, against real runs."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from dashboards import refresh, refresh_until, settled, straggling, until_ready
from prelude import Actor, error_of, forever, spawn

import shoal


def assert_stands_out(page, expect, rank, word, sign):
    """In the findings, the grid and the timeline, with no click or scroll."""
    expect(page.locator("#findings li", has_text=word).first).to_contain_text(rank)
    expect(page.locator("#findings li", has_text=word).first).to_be_in_viewport(ratio=1)
    label = page.locator(".label.marked", has_text=rank).first
    expect(label).to_be_in_viewport(ratio=1)
    expect(label).to_contain_text(sign)
    cell = page.locator(f".cell[data-origin='{label.get_attribute('data-origin')}']")
    expect(cell).to_be_in_viewport()
    expect(cell).to_have_text(sign)


def requests_in_ten_minutes(page):
    settled(page).evaluate("() => { window.asked = 0; window.fetch = () => new Promise(() => asked++) }")
    page.clock.fast_forward("10:00")
    return page.evaluate("asked")


def test_a_straggler_its_log_and_its_timeline(runs, drive, visit, expect):
    driver = until_ready(drive(straggling))
    page = visit()
    refresh_until(page, "rank 2 at step 5")
    refresh_until(page, "▲ Straggler")
    assert_stands_out(page, expect, "sampler[2]", "Straggler", "▲")
    expect(page.locator("#methods tr", has_text="generate()").last).to_contain_text("sampler[2]")
    assert "#" not in page.url

    page.locator(".label", has_text="sampler[1]").click()
    expect(page.locator("#log")).to_contain_text("rank 1 at step 5")

    driver.finish()
    refresh_until(page, "Ended")
    while page.is_visible("#refresh"):
        refresh(page)
    page.reload()
    row = page.locator(".label", has_text="sampler[2]")
    row.scroll_into_view_if_needed()
    canvas, y = settled(page).locator("canvas").bounding_box(), row.bounding_box()["y"] + 7
    for x in range(int(canvas["x"] + canvas["width"]) - 20, 160, -20):
        page.mouse.move(x, y)
        if page.is_visible("#tooltip") and "generate() on sampler[2]" in page.inner_text("#tooltip"):
            break
    expect(page.locator("#tooltip")).to_contain_text(re.compile(r"call \d+ · returned"))

    def window_after(action):
        with page.expect_response(re.compile("rows=")) as response:
            action()
        settled(page)
        timeline = response.value.json()["timeline"]
        return timeline["since"], timeline["until"] - timeline["since"]

    since, length = window_after(lambda: page.mouse.dblclick(x, y))
    assert since > 0
    assert 0.4 < length < 1.5
    earlier, same = window_after(lambda: page.keyboard.press("a"))
    assert (earlier < since, same) == (True, pytest.approx(length))
    assert window_after(lambda: page.click("#zoom-in"))[1] == pytest.approx(length / 2)
    assert window_after(lambda: page.click("#whole"))[0] == 0
    assert requests_in_ten_minutes(page) == 0


def test_a_rank_that_is_killed_while_the_page_is_open(runs, drive, visit, expect):
    @drive
    def driver():
        mesh = spawn(3, name="reward")
        pids = mesh.all(Actor.run)(os.getpid).result()
        print(pids[1], flush=True)
        sys.stdin.readline()
        mesh.restart(only_dead=True)
        forever()

    victim = int(driver.read_line())
    page = visit()
    expect(page.locator(".label")).to_have_count(4)
    expect(page.locator("#findings li")).to_have_count(0)
    os.kill(victim, signal.SIGKILL)
    refresh_until(page, "✕ Died")
    assert_stands_out(page, expect, "reward[1]", "Died", "✕")
    expect(page.locator("#details")).to_contain_text("SIGKILL")

    page.locator(".label", has_text="reward[1]").click()
    driver.send()
    refresh_until(page, "Restarts")
    expect(page.locator(".label", has_text="reward[1]")).to_have_count(1)


def activity(pid):
    """A signal would change this. So would an idle worker's own timer, so it must be one that hangs."""
    return Path(f"/proc/{pid}/task/{pid}/schedstat").read_text()


def test_a_hang_shows_and_its_workers_are_left_alone(runs, drive, visit, expect):
    @drive
    def driver():
        def step(hangs):
            if hangs and shoal.context().rank == 1:
                threading.Event().wait()

        mesh = spawn(3, name="trainer")
        print(*mesh.all(Actor.run)(os.getpid).result(), flush=True)
        for turn in range(6):
            mesh.all(Actor.run)(step, turn == 5).result()

    pids = driver.read_line().split()
    page = visit()
    refresh_until(page, "‖ Hang")
    assert_stands_out(page, expect, "trainer[1]", "Hang", "‖")
    expect(page.locator("#verdict")).to_contain_text("shoal doctor 2")

    before = activity(pids[1])
    for _ in range(10):
        refresh(page)
    assert activity(pids[1]) == before

    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    assert requests_in_ten_minutes(page) == 0
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    assert page.evaluate("asked") == 1


def test_names_logs_and_exceptions_stay_text(runs, drive, serve, visit, expect):
    markup = "<img src=x onerror=alert(1)>"

    @drive
    def driver(cluster):
        class Hostile:
            def fail(self):
                with shoal.span("<b id=x>\u202e"):
                    os.write(1, markup.encode() + b" \xff \x07 \xe2\x80\xae end\n")
                raise ValueError(f"</p>{markup}\x1b[2J\u2066")

        with cluster:
            cluster.spawn(Hostile)().all(Hostile.fail)().result()

    driver.finish(code=1)
    # As from someone else's folder, whose names nothing has checked.
    for path in runs.glob("*/*.json"):
        path.write_text(path.read_text().replace('"hostile"', json.dumps(f"{markup}\u202e")))
    record = next(runs.glob("*/run.json"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"name": f"{markup}\x1b[2J\udcff"}))

    dashboard = serve()
    assert "\x1b" not in dashboard.greeting
    page = visit(dashboard)
    expect(page.locator("#log")).to_contain_text(rf"{markup} \xff \x07 \u202e end")
    expect(page.locator("#name")).to_have_text(rf"{markup}\x1b[2J\udcff")
    expect(page.locator("#verdict")).to_contain_text(f"</p>{markup}")
    expect(page.locator(".mesh h3").nth(1)).to_have_text(rf"{markup}\u202e")
    page.dispatch_event("#minor", "click")
    expect(page.locator("#methods")).to_contain_text("<b id=x>")
    expect(page.locator("main img, h1 img, #x")).to_have_count(0)
    assert not re.search("[\x00-\x08\x1b\u202e\u2066]", page.text_content("html"))

    page.goto(f"{dashboard.origin}#wrong")
    expect(page.locator("#error")).to_contain_text("The token is missing or wrong")
    expect(page.locator("main")).to_be_hidden()


def test_the_truncated_records_of_a_killed_run_open(runs, drive, visit, expect):
    driver = until_ready(drive(straggling))
    processes = driver.processes()
    for end in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another go
        for process in processes:
            end(process)
    driver.wait_until_nothing_is_left()
    records = [path for path in runs.glob("*/*") if path.is_file() and path.suffix != ".json"]
    for path in records:
        os.truncate(path, max(0, path.stat().st_size - 5))
    os.truncate(next(runs.glob("*/worker-4.events")), 3)

    page = visit()
    expect(page.locator("#condition")).to_have_text("Cut off")
    expect(page.locator(".label")).to_have_count(5)
    expect(page.locator("#log")).to_contain_text("at step 0")
    expect(settled(page).locator("#error")).to_be_hidden()

    shutil.rmtree(runs)
    page.click("#zoom-in")
    expect(page.locator("#error")).to_contain_text("has been deleted")


def multiply(folder, ranks, straggler):
    """Makes the records of straggling() those of a larger mesh."""
    state, run = (json.loads((folder / name).read_text()) for name in ("state.json", "run.json"))
    originals = {worker["rank"]: worker for worker in state["workers"]}
    state["workers"] = []
    for rank in range(ranks):
        model, number = originals[2 if rank == straggler else rank % 2], 100 + rank
        state["workers"].append(model | {"id": number, "origin": number, "rank": rank})
        for path in folder.glob(f"worker-{model['id']}.*"):
            os.link(path, folder / f"worker-{number}{''.join(path.suffixes)}")
    run["meshes"][0]["shape"] = {"dp": ranks // 8, "tp": 8}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "run.json").write_text(json.dumps(run))


def test_a_thousand_ranks(runs, drive, visit, expect):
    driver = drive(straggling)
    driver.finish()
    driver.wait_until_nothing_is_left()
    multiply(next(runs.iterdir()), 1000, straggler=871)
    page = visit()
    assert_stands_out(page, expect, "sampler[871]", "Straggler", "▲")
    expect(page.locator(".cell")).to_have_count(1001)
    expect(page.locator(".cell").last).to_be_in_viewport()

    with settled(page).expect_response(re.compile("rows=[^&]*1099")) as response:
        page.locator(".cell").last.click()
    assert len(response.value.json()["timeline"]["rows"]) < 20
    expect(page.locator(".label.chosen")).to_have_text("sampler[999]")
    expect(page.locator("#details h2")).to_have_text("sampler[999]")


def test_pools_and_queues_have_tables_and_replaced_members_are_no_finding(drive, visit, expect):
    @drive
    def driver(cluster):
        pool, queue = spawn(2, name="sampler").pool(), cluster.queue("<img src=x> episodes", items=4)
        for _ in range(2):
            error_of(pool.call(Actor.run)(os._exit, 1))
        while len(pool.all(Actor.run)(int).result()) < 2:
            pass
        for size in 4, 3:
            pool.resize(size).result()
        for item in range(3):
            queue.put(item).result()
        print("ready", flush=True)
        input()

    until_ready(driver)
    page = settled(visit())
    row = ["sampler", "3", "3", "0", "0", "0", "0", "2", "0", "2"]
    expect(page.locator("#pools tbody td")).to_have_text([*row, ""])
    expect(page.locator("#queues tbody tr")).to_contain_text("<img src=x> episodes3 of 4")
    expect(page.locator(".mesh", has_text="sampler").locator(".cell")).to_have_text(["0", "1", "2"])
    expect(page.locator("#findings li")).to_have_count(0)
    driver.send()
    driver.finish()
    refresh_until(page, "sampler closed")
    expect(page.locator("#findings li")).to_have_count(0)
