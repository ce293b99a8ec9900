"""What runs inside a Ray worker: it tells the parent who it is, and counts its calls."""

import contextlib
import json
import os
import sys
import threading
import time
from typing import Any

import ray
import ray._private.utils
import ray._private.worker

from shoal._errors import Error
from shoal._util import timeouts
from shoal._worker.stacks import serve_as_guest

from . import board, hub_address, hub_launcher, loops, runtime_env, store


def install(notes_path: str, board_path: str, stacks_path: str, requests_path: str) -> None:
    """The paths lead to the parent's files, whatever wrapper stands between."""
    try:
        notes, calls = os.open(notes_path, os.O_WRONLY), os.open(board_path, os.O_RDWR)
        stacks = os.open(stacks_path, os.O_RDWR | os.O_APPEND)
        requests = os.open(requests_path, os.O_RDONLY)
    except OSError as error:
        print(f"shoal: this worker is not watched: it cannot reach its parent: {error}", file=sys.stderr)
        return
    serve_as_guest(stacks)
    worker = _RayHooks(notes, board.Board(calls))
    loops.serve(requests, stacks, lambda: worker.note(has_loop=True))
    os.close(calls)


class _RayHooks:
    def __init__(self, notes: int, calls: board.Board) -> None:
        self._notes, self._board, self._pid = notes, calls, os.getpid()
        self._lock = threading.Lock()
        self._rows: dict[str, memoryview] = {}
        self._actor: str | None = None
        self._is_registered = self._has_world = self._has_rank = self.has_torch_rank = False
        self.current: memoryview | None = None
        self.note(pid=self._pid)

        # Ray retitles the process around every call. Wrapping methods instead would show in tracebacks.
        self._retitle = ray._private.worker._changeproctitle
        ray._private.worker._changeproctitle = self._call
        self._format_error = ray._private.utils.format_error_message
        ray._private.utils.format_error_message = self._failed

    def _call(self, title: str, next_title: str) -> Any:
        if (row := self._rows.get(title)) is None:
            with self._lock:
                row = self._new_row(title, next_title)
        return _CountedCall(self, row, self._retitle(title, next_title))

    def _failed(self, *args: Any, **options: Any) -> str:
        if self.current is not None:
            board.fail(self.current)
        return str(self._format_error(*args, **options))

    def _new_row(self, title: str, next_title: str) -> memoryview:
        if not self._is_registered:
            self._is_registered = True
            try:
                self._register()
            except Exception as error:  # the job must go on
                print(f"shoal: this worker is not fully watched: {error}", file=sys.stderr)
        if self._actor is None and (actor_id := ray.get_runtime_context().get_actor_id()):
            self._actor = next_title.removeprefix("ray::")
            self.note(actor=self._actor, actor_id=actor_id)
            self.look_for_rank()
        if title not in self._rows:
            if len(self._rows) >= board.MOST_METHODS - 1:  # tasks can have a new name each
                title = "other"
            if title not in self._rows:
                self.note(method=title.removeprefix("ray::").removesuffix("()").rpartition(".")[2][:200])
                self._rows[title] = self._board.row(len(self._rows))
        return self._rows[title]

    def _register(self) -> None:
        rays: Any = ray._private.worker.global_worker
        self.note(
            ray_id=ray.get_runtime_context().get_worker_id(),
            logs=rays.node.get_logs_dir_path(),
            errors=rays.get_err_file_path(),
        )
        try:
            runtime_env.require_ray()
        except Error as error:
            self.note(is_unfit=True)
            if store.claim("complaint"):
                print(f"shoal: this job is not watched. {error}", file=sys.stderr)
            return
        found = _hub_address()
        runtime_env.cover_actors(found.python)
        self.note(hub=found.text())

    def look_for_rank(self) -> None:
        """From torch. Until it has a process group, from the variable that launchers set for it."""
        if self._actor is None:
            return
        if not self._has_world and (port := os.environ.get("MASTER_PORT")):  # rank 0 may choose it in a call
            self._has_world = True
            self.note(world=port)
        dist: Any = sys.modules.get("torch.distributed")
        if getattr(dist, "is_initialized", bool)():
            self.has_torch_rank = True
            self.note(rank=dist.get_rank())
        elif not self._has_rank and (text := os.environ.get("RANK", "")).isdecimal():
            self._has_rank = True
            self.note(rank=int(text))

    def note(self, **facts: object) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                os.write(self._notes, json.dumps(facts).encode() + b"\n")


class _CountedCall:
    __slots__ = ("_row", "_title", "_worker")

    def __init__(self, worker: _RayHooks, row: memoryview, title: Any) -> None:
        self._worker, self._row, self._title = worker, row, title

    def __enter__(self) -> None:
        self._title.__enter__()
        self._worker.current = self._row
        board.start(self._row)

    def __exit__(self, *error: Any) -> Any:
        board.end(self._row)
        if not self._worker.has_torch_rank:
            self._worker.look_for_rank()
        return self._title.__exit__(*error)


def _hub_address() -> hub_address.HubAddress:
    """Without `shoal watch` there is no hub yet, and the job's first worker starts one."""
    deadline = time.monotonic() + timeouts.WATCH_START
    while (text := store.get("hub")) is None:
        if store.claim("hub"):
            store.put("hub", hub_launcher.beside_worker().text())
        elif time.monotonic() > deadline:
            raise Error("the job's first worker did not start its watch")
        else:
            time.sleep(0.05)
    return hub_address.HubAddress.of(text)
