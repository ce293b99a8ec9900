"""However a run's files are damaged, each command gives output, or one line that names the file."""

import contextlib
import functools
import io
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prelude import Actor, error_of, forever, spawn, start, touch, wait_for
from scripting import script_of

import shoal
from shoal import _cli
from shoal._apps.dashboard.query import Query
from shoal._apps.dashboard.viewer import Viewer
from shoal._observe.monitor import health
from shoal._observe.records.runs import BadRun, Run

COMMANDS = [
    *(f"{name} {flag}" for name in ("ps", "status", "doctor", "summary") for flag in ("--all", "--json")),
    *("logs", "logs --json", "trace -o - --since 0.001", "metrics"),
]
ODD_VALUES = [
    *(None, True, 0, 1, 2, -1, 2**63, 10**400, 0.5, -0.5, 1e-320, 1e19, 1e308, math.nan, math.inf),
    *("", "dead", "T", "\0", "\udc80", "\x1b[2J", "{}", [], [[]], [1], ["x"], {}, {"x": 1}),
]
GONE = object()


def story():
    """It ends with a guest, a restart, a death and a call that still runs."""
    cluster = start(keep_output=True)
    for number in 1, 3, 2:
        print("step", number)
        shoal.log_episode(
            number, [{"role": "assistant", "content": "Hi", "versions": [1]}], reward=1, size=0.5
        )
        shoal.log(number, loss=0.5, **{"seconds/train": 1, "seconds/sample": 2})
    mesh, doomed = spawn(2, name="trainer"), spawn(name="doomed")
    guest = spawn(2, name="guest", inside=mesh)
    with shoal.span("step"):
        guest.all(Actor.run)(print, "a line").result()
    for again in (True, False):
        error_of(doomed.one(Actor.run)(os.abort))
        if again:
            doomed.restart()
    mesh.all(Actor.run)(lambda: os.environ["RANK"] == "1" and (touch("in"), forever()))
    wait_for("in")
    time.sleep(1.1)  # for a sample of usage
    cluster.stop(wait=False)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run's files. What takes another host, a GPU, a stall or `shoal watch` is added by hand."""
    place = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_RUNS_DIR", str(place))
        subprocess.run([sys.executable, "-c", script_of(story)], cwd=place, check=True, capture_output=True)
    (folder,) = (path.parent for path in place.glob("*/run.json"))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    state = json.loads(files["state.json"])
    busy = next(worker for worker in state["workers"] if worker["open_calls"] and worker["mesh"] == "trainer")
    far = busy | {"id": 9, "origin": 9, "mesh": "far", "phase": "running", "waiting_for": busy["call"]}
    state["hosts"] = [
        {"name": "there", "silent": False, "age": 1.5, "workers": [far]},
        {"name": "lost", "silent": True, "age": 9, "workers": [far | {"id": 10, "origin": 10}]}
        | {"loss": "was lost.", "lost_for": 1},
    ]
    state["calls"] = [{"id": busy["call"], "method": "run", "behind": [], "missing": [busy["id"], 9]}]
    gpu = {"index": 0, "name": "GPU", "busy": 0.5, "used_bytes": 1, "total_bytes": 2}
    sample = json.loads(files["host-0.usage"].splitlines()[-1]) | {"gpus": [gpu]}
    stall = {"format": 1, "call": busy["call"], "text": "Stuck.", "suspects": [9]}
    added = {"state.json": state, "stall.json": stall, "host-1.usage": sample}
    return files | {name: file_of(name, record) for name, record in added.items()}


@pytest.fixture
def read(whole, runs, monkeypatch):
    """Runs every reader over the files with these changes, and returns their errors."""
    folder = runs / "20260101-000000-abcdef"
    monkeypatch.setattr(_cli, "make_parser", functools.cache(_cli.make_parser))  # most of a command's time

    def read(changes):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name, content in (whole | changes).items():
            if content is Path:
                (folder / name).mkdir()
            elif content is not GONE:
                (folder / name).write_bytes(content)
        errors = {error_of_command(command, folder) for command in COMMANDS} | {error_of_page(folder)}
        for error in errors - {None}:
            assert "\n" not in error
            assert any(name in error for name in changes), error
        return errors - {None}

    return read


def error_of_command(command, folder):
    name, *options = command.split()
    output, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = _cli.main([name, *options, *([str(folder)] if name != "ps" else [])])
    assert status == (2 if errors.getvalue() else 0)
    assert b"\x1b" not in output.buffer.getvalue() or name == "metrics"
    return errors.getvalue().removeprefix(f"shoal {name}: ").removesuffix("\n") or None


def error_of_page(folder):
    try:
        run = Run.at(str(folder))
        viewer = Viewer(run)
        for origin in {0, *(worker.origin for worker in run.status().latest)}:
            answer = viewer.answer(
                Query(not origin, origin, (origin,), charts=not origin, episodes=not origin)
            )
            json.dumps(answer, allow_nan=False)  # as strict as a browser
        state = run.status()
        state.condition = "running"  # only then is a stall's record shown
        list(health._stalls(run, state))
    except BadRun as error:
        return str(error)


def file_of(name, record):
    text = json.dumps(record)
    return (f"shoal-usage 1\n{text}\n" if name.endswith(".usage") else text).encode()


def places_in(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places_in(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return None if new is GONE else new
    value = value.copy()
    if new is GONE and len(path) == 1:
        del value[path[0]]
    else:
        value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


def test_whole_files_give_no_error(read):
    assert not read({})


def test_odd_values(whole, read, fuzzing):
    @fuzzing
    @given(st.sampled_from(["state.json"] * 5 + ["run.json", "host-1.usage", "stall.json"]), st.randoms())
    def damage(name, random):
        record = json.loads(whole[name].splitlines()[-1])
        for _ in range(random.randint(1, 3)):
            path = random.choice(list(places_in(record)))
            old = record
            for key in path:
                old = old[key]
            # Those of the right type get furthest.
            alike = [value for value in ODD_VALUES if type(value) is type(old)]
            record = replaced(record, path, random.choice([*ODD_VALUES, GONE, *alike * 10]))
        read({name: file_of(name, record)})

    damage()


def test_odd_bytes(whole, read, fuzzing):
    runs_of_one = st.sampled_from([b"\0", b"\xff", b"\x7f", b"9", b"["]).map(lambda byte: byte * 8)

    @fuzzing
    @given(st.sampled_from(sorted(whole)), st.randoms(), st.binary(max_size=16) | runs_of_one)
    def damage(name, random, new):
        start = random.randint(0, len(whole[name]))
        end = random.choice([start, start + len(new), start + len(new), len(whole[name])])
        read({name: whole[name][:start] + new + whole[name][end:]})

    damage()


def test_a_file_that_is_gone_or_is_a_folder(whole, read):
    for name in {name.partition("-")[2][-4:] or name: name for name in whole}.values():
        read({name: GONE})
        read({name: Path})


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("run.json", ["started"], "noon", "started is 'noon', where a number belongs"),
        ("run.json", ["meshes", 0, "name"], GONE, "meshes[0].name is missing"),
        ("state.json", ["workers", 0, "seconds"], math.nan, "workers[0].seconds is nan"),
        ("state.json", ["workers", 0, "phase"], "", "where one of waiting, preparing"),
        ("state.json", ["hosts", 0, "workers"], {}, "hosts[0].workers is {}, where a list belongs"),
        ("state.json", ["workers", 0, "detail"], "", None),
        ("state.json", ["workers", 0, "mesh"], "\udc80", None),
        ("host-1.usage", ["gpus", 0, "busy"], "x", None),
    ],
)
def test_a_damaged_value_is_named_or_passed_over(whole, read, name, path, value, message):
    errors = read({name: file_of(name, replaced(json.loads(whole[name].splitlines()[-1]), path, value))})
    assert [message in error for error in errors] == [True] if message else not errors


def test_a_frames_file_that_is_a_pipe_or_has_no_possible_name(whole, read, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    state = json.loads(whole["state.json"])
    places = [path for path in places_in(state) if path[-1:] == ("file",)]
    assert places
    for name in "\0", str(tmp_path / "pipe"):
        for path in places:
            state = replaced(state, path, name)
        assert not read({"state.json": file_of("state.json", state)})


def test_calls_that_are_behind_each_other(whole, read):
    state = json.loads(whole["state.json"])
    state["calls"][0]["behind"] = [state["calls"][0]["id"]]
    assert not read({"state.json": file_of("state.json", state)})


def test_very_deep_and_very_long_values(whole, read):
    log = next(name for name in whole if name.endswith(".log"))
    assert not read({log: b"shoal-log 1\n" + b"9" * 400 + b" o late\n"})
    assert not read({"host-1.usage": b"shoal-usage 1\n" + b"[" * 100_000 + b"\n"})
    assert read({"state.json": b"[" * 100_000})
    for name in "figures.journal", "episodes.journal":
        assert not read({name: whole[name] + b"[" * 100_000 + b"\n"})
        assert not read({name: whole[name].replace(b"0.5", b"1e999")})
        assert not read({name: whole[name].replace(b'_ns":', b'_ns":' + b"9" * 400)})
