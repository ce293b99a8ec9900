"""Large runs, made by multiplying what the agent of a small real one says. Tests use them too."""

import contextlib
import copy
import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shoal._observe.doctor.verdict import verdict_of
from shoal._observe.records import run_folder
from shoal._observe.records.packets import packet_of, read_packet
from shoal._observe.records.runs import Run

Record = dict[str, Any]

RANKS_TO_A_HOST = 8
_STACKS = ("threads", "tasks")
_EXAMINED = ("cores", "runnable", "hogs_gil", *_STACKS)
_HANG_SECONDS = 400.0
_USAGE_SAMPLES = 400  # about an hour's
_WORKERS_CALL = 1 << 42


class Seed:
    """The folder of `stuck_job.py`, and its agent's answer to the doctor."""

    def __init__(self, runs: Path) -> None:
        command = [sys.executable, str(Path(__file__).with_name("stuck_job.py"))]
        variables = os.environ | {"SHOAL_RUNS_DIR": str(runs)}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as job:
            assert job.stdout
            if b"stuck\n" not in job.stdout:
                raise RuntimeError("the small run ended before it was stuck")
            [self.folder] = runs.iterdir()
            run = Run.at(str(self.folder))
            while verdict_of(run.examine()).kind != "late-for-collective":
                time.sleep(0.05)
            self.answer: Record = run._ask("examine") or {}
            job.communicate()
        frames: list[Record] = []
        for stack in _stacks_in(self.answer["workers"]):
            for place, frame in enumerate(stack):
                frames += [frame] if isinstance(frame, dict) else []
                stack[place] = frame if isinstance(frame, dict) else frames[frame]


class LargeRun:
    """One mesh on hosts of its own, in one of the `CASES`. The rank at fault, if one is, is `odd_rank`."""

    def __init__(self, seed: Seed, case: str, ranks: int) -> None:
        self._seed, self.odd_rank = seed, min(ranks * 4 // 5 + 3, ranks - 1)
        self.answer: Record = copy.deepcopy(seed.answer | {"workers": [], "pools": [], "queues": []})
        self.answer["driver"] = _after_the_hang(self.answer["driver"])
        self.answer["monotonic_ns"] += round(_HANG_SECONDS * 1e9)
        self.workers: list[Record] = []
        self._models: list[int] = []
        self._hosts = [
            {"name": f"n{number}", "number": number, "silent": False, "age": 0.0}
            for number in range(1, ranks // RANKS_TO_A_HOST + 1)
        ]
        self._ranks = ranks
        CASES[case][1](self)
        for place, host in enumerate(self._hosts):
            its = self.workers[place * RANKS_TO_A_HOST :][:RANKS_TO_A_HOST]
            self.answer["hosts"].append(host | {"workers": _with_numbered_frames(its)})

    @property
    def odd_host(self) -> Record:
        return self._hosts[self.odd_rank // RANKS_TO_A_HOST]

    def copy_workers(self, model_of: Callable[[int], int]) -> list[int]:
        """Of the small run's, by their places. Returns their ids."""
        models = list(map(_after_the_hang, self._seed.answer["workers"]))
        for rank in range(self._ranks):
            model = models[model_of(rank)]
            own = {"id": rank + 1, "origin": rank + 1, "rank": rank, "pid": 100_000 + rank}
            self.workers.append(model | own)
            self._models.append(model["id"])
        return [worker["id"] for worker in self.workers]

    def write(self, folder: Path, *, with_files: bool = True) -> None:
        folder.mkdir(parents=True)
        run = json.loads((self._seed.folder / "run.json").read_text())
        shape = {"dp": len(self._hosts), "tp": RANKS_TO_A_HOST}
        run["meshes"] = [{"name": self.workers[0]["mesh"], "shape": shape, "guest": 0, "inside": None}]
        (folder / "run.json").write_text(json.dumps(run))
        if self.answer["ending"]:
            (folder / "state.json").write_text(json.dumps(self.answer | {"calls": []}))
        if not with_files:
            return
        shutil.copy(self._seed.folder / "driver.events", folder)
        for worker, model in zip(self.workers, self._models, strict=True):
            for suffix in ".events", ".log":
                with contextlib.suppress(FileNotFoundError):
                    os.link(
                        self._seed.folder / f"worker-{model}{suffix}",
                        folder / f"worker-{worker['id']}{suffix}",
                    )
        (folder / "host-1.usage").write_text(self._usage(run["started_monotonic_ns"]))
        for host in self._hosts[1:]:
            os.link(folder / "host-1.usage", folder / f"host-{host['number']}.usage")

    @contextlib.contextmanager
    def answering(self, folder: Path) -> Iterator[None]:
        """In place of its agent, which has nothing to gather and answers at once. An ended run has none."""
        glance = self.answer | {"hosts": [_unexamined(host) for host in self.answer["hosts"]]}
        records = {b"examine": self.answer, b"glance": glance, b"status": glance | {"calls": []}}
        answers = {
            word: json.dumps(record, separators=(",", ":")).encode() for word, record in records.items()
        }

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                with self.request.makefile("rb") as stream:
                    question = read_packet(stream)
                if question:
                    self.request.sendall(packet_of(answers.get(question, b"{}")), socket.MSG_NOSIGNAL)

        if self.answer["ending"]:
            yield
            return
        with run_folder.socket_address(str(folder), run_folder.AGENT_SOCKET) as address:
            server = socketserver.UnixStreamServer(address, Handler)
        with server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()

    def _usage(self, start_ns: int) -> str:
        """The small run had no GPUs, so these are made up."""
        mesh = {"name": self.workers[0]["mesh"], "cores": 7.5, "resident_bytes": 2**37, "threads": 96}
        gpu = {"name": "A GPU", "busy": 0.9, "used_bytes": 2**36, "total_bytes": 80 * 2**30}
        sample = {"meshes": [mesh], "gpus": [{"index": index, **gpu} for index in range(RANKS_TO_A_HOST)]}
        step = (self.answer["monotonic_ns"] - start_ns) // _USAGE_SAMPLES
        lines = (json.dumps({"monotonic_ns": start_ns + step * at, **sample}) for at in range(_USAGE_SAMPLES))
        return "\n".join(["shoal-usage 1", *lines, ""])


def _after_the_hang(record: Any) -> Any:
    """As it would be that much later."""
    if isinstance(record, list):
        return list(map(_after_the_hang, record))
    if not isinstance(record, dict):
        return record
    grown = ("age", "seconds", "call_seconds", "since_last")
    return {
        key: value + _HANG_SECONDS if key in grown else _after_the_hang(value)
        for key, value in record.items()
    }


def _stacks_in(workers: list[Record]) -> Iterator[list[Any]]:
    return (stack for worker in workers for key in _STACKS for stack in worker.get(key, ()))


def _with_numbered_frames(workers: list[Record]) -> list[Record]:
    """As a host's agent writes them."""
    workers = [one | {key: list(map(list, one[key])) for key in _STACKS if key in one} for one in workers]
    numbers: dict[str, int] = {}
    for stack in _stacks_in(workers):
        for place, frame in enumerate(stack):
            stack[place] = numbers.get(frame["place"], frame)
            numbers.setdefault(frame["place"], len(numbers))
    return workers


def _unexamined(host: Record) -> Record:
    workers = [{key: one[key] for key in one if key not in _EXAMINED} for one in host["workers"]]
    return host | {"workers": workers}


def _late_rank(run: LargeRun) -> None:
    _in_collective(run, lambda rank: 2 if rank == run.odd_rank else 0)
    run.workers[run.odd_rank] |= {"cores": 1.0, "recent_cores": 1.0}


def _in_collective(run: LargeRun, model_of: Callable[[int], int] = lambda _: 0) -> None:
    ids = run.copy_workers(model_of)
    run.answer["calls"] = [call | {"missing": ids} for call in run.answer["calls"] if not call["pool"]]


def _all_different(run: LargeRun) -> None:
    _in_collective(run, lambda _: 2)
    for worker in run.workers:
        main, *others = worker["threads"]
        moved = [
            frame
            | {"file": "train.py", "line": worker["id"], "place": f"train.py:{worker['id']} in part{depth}"}
            for depth, frame in enumerate(main[:5])
        ]
        worker["threads"] = [moved + main[5:], *others]


def _lost_host(run: LargeRun) -> None:
    _in_collective(run)
    name = run.odd_host["name"]
    run.odd_host.update(loss=f"on {name} was lost with its host: it has not answered for 20 s.", lost_for=60)
    lost = {
        worker["id"]
        for worker in run.workers
        if worker["rank"] // RANKS_TO_A_HOST + 1 == run.odd_host["number"]
    }
    left = [worker["id"] for worker in run.workers if worker["id"] not in lost]
    for call in run.answer["calls"]:
        call.update(failed=True, finished=sorted(lost), missing=left)


def _all_dead(run: LargeRun) -> None:
    _in_collective(run)
    for worker in run.workers:
        how = "SIGSEGV" if worker["rank"] == run.odd_rank else "SIGABRT"
        detail = f"(pid {worker['pid']}) was killed by {how} during step(), call {worker['call']}."
        worker.update(phase="dead", detail=detail, seconds=60.0 if how == "SIGSEGV" else 50.0)
    run.answer["calls"] = []


def _ring_of_waits(run: LargeRun) -> None:
    """Each rank is in a call that has called the next rank."""
    _in_collective(run, lambda _: 2)
    ids, call = [worker["id"] for worker in run.workers], run.answer["calls"][0]
    for worker, other in zip(run.workers, [*ids[1:], ids[0]], strict=True):
        worker["waiting_for"] = worker["id"] * _WORKERS_CALL + 1
        run.answer["calls"].append(
            call | {"id": worker["waiting_for"], "parent": call["id"], "missing": [other]}
        )


def _chain_of_waits(run: LargeRun) -> None:
    """The same, but the odd rank waits for none."""
    _ring_of_waits(run)
    run.workers[run.odd_rank]["waiting_for"] = 0
    del run.answer["calls"][run.odd_rank - len(run.workers)]


def _starting(run: LargeRun) -> None:
    _in_collective(run)
    for worker in run.workers:
        phase = "importing" if worker["rank"] == run.odd_rank else "constructing"
        worker.update(phase=phase, method="__init__", call=1, detail="__init__(), call 1", threads=[])


def _full_pool(run: LargeRun) -> None:
    """Each member is in a call of its own, and one more waits for each because of its key."""
    ids = run.copy_workers(lambda _: 3)
    running, waiting = (call for call in run.answer["calls"] if call["pool"])
    run.answer["calls"] = []
    for worker in run.workers:
        call = running["id"] + 2 * worker["id"]
        worker.update(call=call, detail=f"episode(), call {call}", open=[worker["open"][0] | {"id": call}])
        run.answer["calls"].append(
            running | {"id": call, "missing": [worker["id"]], "seconds": _HANG_SECONDS}
        )
    for worker in run.workers:
        keyed = {"id": worker["call"] + 1, "key": str(worker["id"]), "key_holder": worker["id"]}
        run.answer["calls"].append(waiting | keyed | {"seconds": _HANG_SECONDS})
    [pool], [queue] = run._seed.answer["pools"], run._seed.answer["queues"]
    members = [pool["members"][0] | {"workers": [worker], "waiting": 1} for worker in ids]
    run.answer["pools"] = [pool | {"size": len(ids), "waiting": len(ids), "members": members, "origins": ids}]
    run.answer["queues"] = [_after_the_hang(queue | {"puts": queue["puts"] | {"origins": ids}})]


def _interrupted(run: LargeRun) -> None:
    _late_rank(run)
    run.answer["ending"] = "was ended by its driver"
    del run.answer["driver"]["cores"]
    for worker in run.workers:
        worker.update(phase="stopped", detail="", seconds=0.0)
        del worker["cores"]


CASES: dict[str, tuple[str, Callable[[LargeRun], None]]] = {
    "late-rank": ("All but one rank wait in a collective, with 63 calls queued", _late_rank),
    "all-different": ("Every rank has another stack", _all_different),
    "lost-host": ("A host is lost during a collective", _lost_host),
    "all-dead": ("One rank crashed, and then all others", _all_dead),
    "starting": ("One rank is late to start", _starting),
    "ring": ("Each rank waits for the next, in a ring", _ring_of_waits),
    "chain": ("Each rank but one waits for the next", _chain_of_waits),
    "pool": ("A full pool, with a call waiting for each member", _full_pool),
    "ended": ("The first, after Ctrl-C, read from its folder", _interrupted),
}
