"""The dashboard's server, without a browser."""

import json
import shutil

import psutil
import pytest

import shoal
from shoal._apps.dashboard import lanes
from shoal._observe.records.timeline import Bar


@pytest.fixture
def folder(runs):
    with shoal.start():
        pass
    return next(runs.iterdir())


def test_it_listens_on_loopback_and_gives_data_only_for_the_token(folder, serve):
    dashboard = serve()
    assert [c.laddr.ip for c in psutil.Process(dashboard.process.pid).net_connections()] == ["127.0.0.1"]
    assert f"ssh -L {dashboard.port}:127.0.0.1:{dashboard.port} " in dashboard.greeting
    assert dashboard.data("look=1")["overview"]["id"] == folder.name
    for wrong in ("", "Bearer ", "Bearer é", f"Bearer {dashboard.token[:-1]}", f"Bearer {serve().token}"):
        response, body = dashboard.request("/data?look=1", Authorization=wrong)
        assert (response.status, list(json.loads(body))) == (401, ["error"])

    response, body = dashboard.request("/", Authorization="")
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert folder.name.encode() not in body


def test_it_refuses_other_hosts_methods_paths_and_queries(folder, serve):
    dashboard = serve()
    hosts = {"localhost:9000": 200, "[::1]:1": 200, "127.0.0.1": 200}
    hosts |= dict.fromkeys(["", "other.invalid", "localhost.invalid", "127.0.0.1.invalid:80"], 403)
    for path in ("/", "/data"):
        assert {host: dashboard.request(path, Host=host)[0].status for host in hosts} == hosts
    for method in ("POST", "PUT", "DELETE", "PATCH", "OPTIONS"):
        assert dashboard.request("/data", method)[0].status == 405
    response, body = dashboard.request("/", "HEAD")
    assert (response.status, body) == (200, b"")
    for path in ("/../server.py", "/%2e%2e/server.py", "/static/main.js", f"/{folder}/run.json"):
        assert dashboard.request(path)[0].status == 404
    for query in (
        "rank=x",
        "rank=-1",
        "rows=",
        "rows=" + "1," * 200 + "1",
        "until=nan",
        "pixels=0",
        "what=1",
        "step=1.5",
        "first=-1",
        "beside=" + "a/" * 9,
    ):
        assert query.partition("=")[0] in dashboard.data(query, 400)["error"]
    assert dashboard.data("rank=99&rows=99")["timeline"]["rows"] == {"99": {}}


def test_it_says_why_it_cannot_serve(folder, serve, terminal):
    dashboard = serve()
    assert "Address already in use" in terminal("dashboard", "--port", str(dashboard.port), code=2)
    assert "expected a port" in terminal("dashboard", "--port", "70000", code=2)
    (folder / "state.json").write_text('{"format": 1, "work')
    assert "could not read" in terminal("dashboard", code=2)
    shutil.rmtree(folder)
    assert "has been deleted" in dashboard.data("look=1", 503)["error"]
    assert "there is no run" in terminal("dashboard", code=2)


def bar(start, end, name="step", outcome="returned"):
    return Bar(start, end, "call", name, outcome, 1, 0, 0, 0, 0, 0)


@pytest.mark.parametrize("length", [0.0009, 0.05, 3], ids=["in turn", "overlapping", "piled up"])
def test_bars_are_bounded_by_the_pixels_and_none_is_lost(length):
    bars = [
        bar(i / 1000, i / 1000 + length, f"method{i % 3}", "raised" if i == 77 else "returned")
        for i in range(80_000)
    ]
    groups = [group for lane in lanes._lanes(bars) for group in lanes._merged(lane, thin=80 / 500)]
    records = [lanes._record(group, {}) for group in groups]
    assert 20 < len(records) <= 3 * 1000
    assert sum(record.get("count", 1) for record in records) == len(bars)
    assert sum(record.get("raised", record.get("outcome") == "raised") for record in records) == 1
