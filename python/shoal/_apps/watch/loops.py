"""Has an async actor's loop add its tasks to a stack dump. Its main thread runs no signal handlers."""

import os
from collections.abc import Callable
from typing import Any

import ray._raylet

from shoal._worker.stacks import write_tasks

_POLL_SECONDS = 0.01
_MOST_POLLS = 100
_END_OF_THREADS = b" the GIL\n"


def serve(requests: int, stacks: int, on_loop: Callable[[], None]) -> None:
    """From the first loop that Ray makes. The parent empties `stacks`, and then writes to `requests`."""
    raylet: Any = ray._raylet
    if not hasattr(raylet, "get_new_event_loop"):
        return
    new_loop = raylet.get_new_event_loop

    def first_loop() -> Any:
        raylet.get_new_event_loop = new_loop
        loop = new_loop()
        loop.add_reader(requests, on_request, loop)
        on_loop()
        return loop

    def on_request(loop: Any) -> None:
        os.read(requests, 4096)
        follow_threads(loop, _MOST_POLLS)

    def follow_threads(loop: Any, polls: int) -> None:
        size = len(_END_OF_THREADS)
        if os.pread(stacks, size, max(0, os.fstat(stacks).st_size - size)) == _END_OF_THREADS:
            write_tasks()
        elif polls:
            loop.call_later(_POLL_SECONDS, follow_threads, loop, polls - 1)

    raylet.get_new_event_loop = first_loop
