"""Notices when Ray takes back what a mesh was granted. Its workers are not Ray's, so Ray cannot end them."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ray

from . import groups

_LOOK_SECONDS = 0.25


def watch(held: Sequence[Any], released: threading.Event, revoke: Callable[[str], None]) -> None:
    threading.Thread(
        target=_watch, args=(held, released, revoke), name="shoal-ray-group", daemon=True
    ).start()


def _watch(held: Sequence[Any], released: threading.Event, revoke: Callable[[str], None]) -> None:
    reason = ""
    while not released.wait(_LOOK_SECONDS):
        # Again and again, since a spawn may be under way.
        if (reason := reason or _why_lost(held)) and not released.is_set():
            revoke(reason)


def _why_lost(held: Sequence[Any]) -> str:
    if not ray.is_initialized():
        return "ray.shutdown() has given back what Ray reserved for it"
    with contextlib.suppress(ray.exceptions.RayError):  # the head may come back
        if "REMOVED" in map(groups.state_of, held):
            return "its placement group was removed"
    return ""
