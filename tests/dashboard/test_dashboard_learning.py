"""Curves, episodes, step marks and the bottleneck, in Chromium, against real runs."""

import math
import re
import shlex
import shutil
import time
from pathlib import Path

from dashboards import refresh, refresh_until, settled, until_ready
from prelude import Actor, spawn, step

import shoal

MARKUP = "<img src=x onerror=alert(1)>"


def episode(number, reward, text, **details):
    call = {"function": {"name": "add", "arguments": {"a": number, "b": 2}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"What is {number} + 2?"},
        {"role": "assistant", "tool_calls": [call], "versions": [number - 1], "tokens": 12},
        {"role": "tool", "name": "add", "content": number + 2},
        {"role": "assistant", "content": text, "versions": [number - 1, number], "tokens": 3},
    ]
    shoal.log_episode(number, messages, reward=reward, **details)


def chart(page, title):
    return page.locator(".plot").filter(has=page.get_by_role("heading", name=title, exact=True))


def point_at(page, dot):
    box = dot.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_a_live_run_that_is_resized_and_goes_back(runs, drive, visit, expect, terminal):
    def program():
        tools = spawn(name="tool").ready().pool()

        def learn(numbers, reward):
            for number in numbers:
                began = time.perf_counter()
                for call in [tools.call(Actor.run)(time.sleep, 0.03) for _ in range(4)]:
                    call.result()
                seconds = {"seconds/tools": time.perf_counter() - began, "seconds/train": 0.01}
                episode(number, reward, f"It is {number + 2}.")
                shoal.log(number, reward=reward * number, staleness=1, staleness_bound=2, **seconds)
                shoal.log(number, queued_groups=number, running_groups=8, restarts=0)
                print(f"step {number} is done")

        learn(range(1, 6), 0.5)
        step("ready")
        learn([3], 1)
        step("ready")

    driver = until_ready(drive(program, name="mine", keep_output=True))
    page = settled(visit())
    expect(page.locator("#name")).to_have_text("mine")
    expect(page.locator("#output div", has_text="step 5 is done")).to_be_in_viewport()
    expect(chart(page, "reward").locator("figcaption")).to_have_text("reward2.5")
    expect(chart(page, "queue").locator(".legend > *")).to_have_text(["queued_groups5", "running_groups8"])
    expect(chart(page, "staleness").locator(".legend > *")).to_have_text(["staleness1", "bound2"])
    heights = [dot.bounding_box()["y"] for dot in chart(page, "reward").locator("circle").all()]
    assert len(heights) == 5
    assert heights == sorted(set(heights), reverse=True)

    expect(page.locator("#bottleneck")).to_contain_text("The tools are the bottleneck")
    command = shlex.split(page.inner_text("#bottleneck code"))
    assert "Pool 'tool' has 4 members; it had 1." in terminal(*command[1:])

    point_at(page, chart(page, "reward").locator("circle").nth(3))
    expect(page.locator("#tooltip > *")).to_have_text(["Step 4", "reward: 2"])
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#episode-list button")).to_have_text(
        ["0.52 turns · 1 tool call · versions 3 to 4It is 6."]
    )
    expect(page.locator("#transcript > .message")).to_have_text(
        [
            "userWhat is 4 + 2?",
            'assistantturn 1 · 12 tokens · version 3add {"a": 4, "b": 2}',
            "tooladd6",
            "assistantturn 2 · 3 tokens · versions 3 to 4It is 6.",
        ]
    )

    driver.send()
    until_ready(driver)
    refresh(page)
    expect(page.locator("#transcript")).to_contain_text("The run went back")
    page.click("#latest-step")
    expect(page.locator("#step")).to_have_value("3")
    expect(page.locator("#episode-list button")).to_have_text(
        [re.compile("^12 turns"), re.compile("^0.5undone")]
    )
    page.click("[data-tab=learning]")
    expect(chart(page, "reward").locator("circle")).to_have_count(3)
    expect(chart(page, "reward").locator(".rollback")).to_have_count(1)

    driver.send()
    driver.finish()
    refresh_until(page, "Ended")
    expect(page.locator("#bottleneck code")).to_have_count(0)
    with page.expect_response(re.compile("rows=")) as response:
        page.click("[data-tab=workers]")
    expect(page.locator("#log")).to_contain_text("step 5 is done")
    timeline = response.value.json()["timeline"]
    assert timeline["steps"][-1][1:] == [3, True]
    page.locator("canvas").scroll_into_view_if_needed()
    canvas = settled(page).locator("canvas").bounding_box()
    share = (timeline["steps"][-1][0] - timeline["since"]) / (timeline["until"] - timeline["since"])
    page.mouse.move(canvas["x"] + 140 + share * (canvas["width"] - 150), canvas["y"] + 25)
    expect(page.locator("#tooltip")).to_contain_text(re.compile("Step 3.*went back"))


def test_other_runs_beside_a_long_one(runs, visit, serve, expect):
    for name, steps in ("short", range(4)), ("quiet", ()), ("long", range(3000)):
        with shoal.start(name=name):
            for number in steps:
                loss = {1234: 99, 2000: math.inf}.get(number, len(name))
                shoal.log(number, loss=loss, **{"reward/a": number, "reward/b": 1e308 * (-1) ** number})
    page = settled(visit(serve("long")))
    expect(page.locator(".plot h3")).to_have_text(["reward", "loss"])
    expect(page.locator("[data-tab=episodes], #driver, #bottleneck").filter(visible=True)).to_have_count(0)
    loss = chart(page, "loss")
    assert len(loss.locator(".curve").get_attribute("points").split()) == 200
    expect(loss.locator(".not-finite")).to_have_count(1)
    expect(loss.locator(".value").last).to_have_text("100")  # the spike was not averaged away
    assert "NaN" not in page.inner_html("#curves")

    expect(page.locator("#compare option")).to_have_text(["Compare with…", re.compile("^short · ")])
    page.select_option("#compare", index=1)
    expect(page.locator(".plot h3")).to_have_text(["reward/a", "loss", "reward/b"])
    expect(loss.locator(".legend > *")).to_have_text(["long4", "short5"])

    box = loss.locator("svg").bounding_box()
    page.mouse.move(box["x"] + 60, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 5, box["y"] + 50)
    page.mouse.up()
    expect(page.locator("#all-steps")).to_contain_text("Steps 0 to ")
    expect(loss.locator(".not-finite")).to_have_count(0)
    page.fill("#names", "D/B")
    expect(page.locator(".plot h3")).to_have_text(["reward/b"])
    page.click("#beside button")
    expect(page.locator(".plot h3")).to_have_text(["reward"])


def test_what_a_model_wrote_stays_text_and_can_be_found(runs, visit, expect):
    text = f"{MARKUP}\x1b[2J\u202e\udcff"
    shown = rf"{MARKUP}\x1b[2J\u202e\udcff"
    with shoal.start(name=MARKUP):
        shoal.log(1, **{text: 1})
    with shoal.start():
        shoal.log(1, **{text: 1})
        episode(1, 1, "It is (3).")
        call = {"name": text, "arguments": text}
        message = {"role": text, "name": text, "content": text, "reasoning": text, "tool_calls": [call]}
        shoal.log_episode(5, [message], ending=text, split=text, error=text, **{text: {text: text}})
        episode(9, 0, "It is 12.")
        episode(9, 1, "It is 11.")

    page = settled(visit())
    page.select_option("#compare", index=1)
    expect(page.locator("#beside")).to_contain_text(MARKUP)
    expect(page.locator(".plot h3")).to_have_text([shown])
    page.click("[data-tab=episodes]")
    page.locator("#episode-list button").first.click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#transcript")).to_contain_text("It is 11.")
    page.fill("#find", "IS (3")
    expect(page.locator("#transcript mark")).to_have_text("is (3")
    expect(page.locator("#found")).to_have_text("1 of 4 episodes kept")
    page.click("#failed")
    expect(page.locator("#transcript")).to_have_text("No episode matches.")
    page.fill("#find", "")
    expect(page.locator("#step")).to_have_value("5")
    expect(page.locator("#transcript pre")).to_have_text([shown, shown, f"{shown} {shown}"])
    expect(page.locator("#transcript .notice")).to_have_text(shown)
    expect(page.locator("main img")).to_have_count(0)
    assert not re.search("[\x1b\u202e]", page.text_content("html"))


def test_a_released_run_opens_and_so_does_one_with_figures_of_a_later_format(runs, visit, expect):
    shutil.copytree(Path(__file__).parents[1] / "released/runs", runs)
    page = settled(visit())
    expect(page.locator("#log")).to_contain_text("about to fail")
    expect(page.locator("#tabs")).to_be_hidden()

    (next(runs.iterdir()) / "figures.journal").write_text("shoal-figures 2\n")
    page = settled(visit())
    expect(page.locator("#no-curves")).to_contain_text("this Shoal reads 'shoal-figures 1'")
    page.click("#findings button")
    expect(page.locator("#log")).to_be_visible()
    expect(page.locator("#log")).to_contain_text("about to fail")
