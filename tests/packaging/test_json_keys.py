"""The keys of the commands' JSON, which later releases keep. Add to these lists, and never take from them."""

import os
import sys
import time

from prelude import Actor, forever, spawn, touch, wait_for

STATUS = "mesh rank host pid phase seconds detail thread_count resident_bytes"
PROCESS = f"{STATUS} id condition call method call_seconds waiting_for threads tasks"
SERVING = {
    "pools": "name condition size serving starting leaving running waiting finished keys replaced stuck note",
    "queues": "name condition items most_items bytes most_bytes waiting_puts waiting_takes put taken lost",
}
KEYS = {
    "ps": {"": "run name condition started workers dead host pid command folder"},
    "status": {"": "run host condition ending workers notes pools queues", "workers": STATUS, **SERVING},
    "logs": {"": "time mesh rank pid stream text"},
    "doctor": {
        "": "run condition verdict calls driver workers notes pools queues",
        **SERVING,
        "verdict": "kind text suspects call",
        "calls": "id method stream failed behind finished missing",
        "driver": PROCESS,
        "workers": PROCESS,
        "threads": "file line function",
    },
    "summary": {
        "": "run seconds roles methods pools queues",
        **SERVING,
        "roles": "name ranks inside busy",
        "methods": "mesh name kind ranks calls raised queued moving running longest straggler",
        "straggler": "worker rank seconds others",
    },
    "check": {
        "": "ok verdict engine faults warnings hosts unreachable bandwidth",
        "hosts": "name address python shoal torch cpus gpus gpu_trouble open_files processes shared_memory",
    },
    "stop": {"": "run was_running"},
}


def objects_in(value, name=""):
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item, name)
    elif isinstance(value, dict):
        yield name, value
        for key, item in value.items():
            yield from objects_in(item, key)


def test_each_command_has_its_keys_and_no_others(drive, terminal):
    @drive
    def driver(cluster):
        mesh, _serving = spawn(2), (spawn(name="pool").pool(), cluster.queue("queue"))
        for _ in range(3):
            mesh.all(Actor.run)(lambda: time.sleep(0.3 * int(os.environ["RANK"]))).result()
        mesh[0].one(Actor.run)(lambda: (print("a line", file=sys.stderr), touch("in"), forever()))
        wait_for("in")
        print("up", flush=True)
        input()

    driver.expect("up")
    while not terminal("logs"):
        pass
    status = terminal.json("status")
    assert {worker["host"] for worker in terminal.json("doctor")["workers"]} == {status["host"]}
    for command, wanted in KEYS.items():
        run = [] if command in ("ps", "check") else [status["run"]]
        output = terminal.json(command, *run, *["--force"] * (command == "stop"))
        found = {name: set(value) for name, value in objects_in(output) if name != "warnings"}
        assert found == {name: set(keys.split()) for name, keys in wanted.items()}, command
