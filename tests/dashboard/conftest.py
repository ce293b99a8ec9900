import os
import sys
from pathlib import Path

import pytest
from dashboards import Dashboard

sys.path.append(str(Path(__file__).parents[2]))  # for the benchmark's browser


@pytest.fixture(scope="module")
def browser():
    lack = pytest.fail if os.environ.get("SHOAL_REQUIRE_BROWSER") == "1" else pytest.skip
    try:
        from playwright.sync_api import expect, sync_playwright

        from benchmarks.dashboard.browser import CHROMIUM, launch
    except ImportError as error:
        lack(f"the page's tests need playwright: {error}")
    if not CHROMIUM:
        lack("the page's tests need chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield browser


@pytest.fixture
def serve(terminal):
    started = []

    def serve(*arguments):
        started.append(Dashboard(terminal.start("dashboard", *arguments)))
        return started[-1]

    yield serve
    for dashboard in started:
        dashboard.end()


@pytest.fixture
def visit(browser, serve):
    """Opens a dashboard's page, which must throw nothing, keep to its policy and ask only its server."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    faults = []

    def visit(dashboard=None):
        dashboard = dashboard or serve()
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(dashboard.origin) or faults.append(sent.url))
        page.clock.install()  # so that a test can skip the wait for a refresh
        page.goto(dashboard.url)
        return page

    yield visit
    context.close()
    assert faults == []


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect
