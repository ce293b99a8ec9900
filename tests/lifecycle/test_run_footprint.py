"""What a run takes from its machine, and what it leaves on disk."""

import json
import os
import socket
import stat
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prelude import Actor, raised, spawn
from scripting import script_of

import shoal

EVENT = struct.Struct("<16xQQ12xB7xB43s")
RETURNED, RAISED = 2, 3
CALL, SEND = 1, 6


def test_nothing_heavy_is_imported_by_the_driver_or_a_worker(check):
    def light():
        class Light:
            def modules(self):
                return list(sys.modules)

    source = script_of(light)

    @check
    def program(cluster):
        for name in shoal.__all__:
            getattr(shoal, name)
        assert not {"torch", "numpy", "ray"} & set(sys.modules)

        with open("light.py", "w") as file:
            file.write(source)
        modules = set(cluster.spawn("light:Light")().one("modules")().result())
        unwanted = {"torch", "numpy", "asyncio", "cloudpickle", "inspect", "subprocess", "shoal._client.mesh"}
        assert not unwanted & modules, unwanted & modules


def test_a_worker_has_at_most_three_threads_and_nobody_listens_on_tcp(check):
    @check
    def program(cluster):
        class Concurrent:
            async def call(self, mesh):
                await mesh.all(Actor.run)(len, bytes(1 << 24))

        cluster.spawn(Concurrent, 2)().all(Concurrent.call)(spawn(2)).result()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert len(processes) == 6
        assert max(process.num_threads() for process in processes) <= 3
        sockets = [connection for process in processes for connection in process.net_connections("inet")]
        assert {connection.status for connection in sockets} <= {psutil.CONN_CLOSE}, sockets


def test_workers_get_torchs_variables_the_drivers_and_their_own(check):
    @check
    def program():
        os.environ.update(RANK="7", WORLD_SIZE="8", INHERITED="two\nlines", REPLACED="old")
        mesh = spawn({"dp": 2, "tp": 2}, env={"REPLACED": "new", "EMPTY": ""})
        found = mesh.all(Actor.run)(lambda: dict(os.environ)).result()
        for rank, variables in enumerate(found):
            expected = {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": "4",
                "LOCAL_WORLD_SIZE": "4",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": found[0]["MASTER_PORT"],
                "INHERITED": "two\nlines",
                "REPLACED": "new",
                "EMPTY": "",
            }
            assert {name: variables[name] for name in expected} == expected
        assert os.environ["REPLACED"] == "old"


def test_twenty_meshes_that_start_at_once_hold_distinct_ports(check):
    @check
    def program():
        with ThreadPoolExecutor(4) as threads:
            meshes = list(threads.map(spawn, [1] * 20))
        assert len({mesh.name for mesh in meshes}) == 20
        ports = {int(mesh.one(Actor.run)(os.getenv, "MASTER_PORT").result()) for mesh in meshes}
        assert len(ports) == 20
        for port in ports:
            with socket.socket() as stranger:
                try:
                    stranger.bind(("127.0.0.1", port))
                except OSError:
                    continue
            sys.exit(f"port {port} is not held")


def events_in(file, wanted=CALL):
    data = file.read_bytes()
    events = EVENT.iter_unpack(data[len(data) % EVENT.size :])
    return [
        (method.rstrip(b"\0").decode(), what, call, parent)
        for call, parent, what, kind, method in events
        if kind == wanted
    ]


def test_the_run_folder_records_meshes_and_calls_even_of_a_killed_worker(check, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(tmp_path / "made" / "here"))

    @check
    def program(cluster):
        class Outer:
            def relay(self, mesh):
                mesh.one(Actor.run)(os.kill, shoal.after(mesh.one(Actor.run)(os.getpid)), 9).result()

        inner = spawn({"dp": 1}, name="inner")
        raised(shoal.WorkerDied, cluster.spawn(Outer)().one(Outer.relay)(inner).result)

    (folder,) = (tmp_path / "made" / "here").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    run = json.loads((folder / "run.json").read_text())
    assert (run["format"], run["name"]) == (1, folder.name)
    assert [(mesh["name"], mesh["shape"]) for mesh in run["meshes"]] == [
        ("inner", {"dp": 1}),
        ("outer", {"rank": 1}),
    ]
    workers = {
        worker["mesh"]: worker for worker in json.loads((folder / "state.json").read_text())["workers"]
    }
    inner, outer = (events_in(folder / f"worker-{workers[mesh]['id']}.events") for mesh in ("inner", "outer"))
    method, _, relay, _ = events_in(folder / "driver.events", SEND)[-1]
    assert method == "relay"
    assert outer[-1][:3] == ("relay", RAISED, relay)
    runs = [(what, parent) for method, what, _, parent in inner if method == "run"]
    assert runs == [(RETURNED, relay)]
    (cut_off,) = workers["inner"]["open"]
    assert (cut_off["name"], cut_off["parent"]) == ("run", relay)


def test_a_runs_folder_that_cannot_be_made_is_one_clear_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(tmp_path / "file" / "runs"))
    with pytest.raises(shoal.Error, match="Set SHOAL_RUNS_DIR"):
        shoal.start()
