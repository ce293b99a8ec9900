"""What `shoal watch` adds to a Ray driver as it connects."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import ray

from shoal._errors import Error
from shoal._net import messages
from shoal._util import timeouts
from shoal._worker import stacks

from . import hub_address, runtime_env, store
from .hub_address import FOLDER_VARIABLE


def connect(rays_connect: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    try:
        found = hub_address.read(os.environ[FOLDER_VARIABLE])
    except (KeyError, OSError):  # a process that outlived the watch
        return rays_connect(*args, **options)
    try:
        runtime_env.require_ray()
    except Error as error:
        _tell(found, {"pid": os.getpid(), "error": str(error)})
        raise SystemExit(f"shoal watch: {error}") from None

    runtime_env.cover_actors(found.python)
    config = options["job_config"] = options.get("job_config") or ray.job_config.JobConfig()
    config.set_runtime_env(runtime_env.watched(dict(config.runtime_env or {}), found.python))
    result = rays_connect(*args, **options)
    found = found.narrowed(ray.util.get_node_ip_address())
    store.put("hub", found.text())
    _tell(found, {"pid": os.getpid(), "stack_file": stacks.serve_in_driver()})
    # Registered after Ray's own handler, so it runs while the workers are still there.
    atexit.unregister(_report_exit)
    atexit.register(_report_exit, found, os.getpid())
    return result


def _report_exit(found: hub_address.HubAddress, pid: int) -> None:
    """Waits for the report of a death, which is often why the driver is ending."""
    if pid == os.getpid():
        error = getattr(sys, "last_value", None)
        summary = error and f"{type(error).__name__}: {error}".partition("\n")[0]
        _tell(found, {"pid": pid, "error": summary})


def _tell(found: hub_address.HubAddress, news: dict[str, Any]) -> None:
    with contextlib.suppress(Error, OSError), found.dial("driver") as hub:
        hub.settimeout(timeouts.WATCH_MESSAGE)
        messages.send(hub, news)
        hub.recv(1)
