"""What the core can tell of a process on this host."""

import json
from typing import Any

from shoal import _core
from shoal._runtime import PACKAGE


def describe(pid: int, stack_file: int | None = None) -> dict[str, Any]:
    """With its stack file it is examined, which takes a moment."""
    record: dict[str, Any] = json.loads(_core.describe_process(pid, stack_file, PACKAGE))
    return record


def is_alive(pid: int) -> bool:
    return describe(pid)["process_state"] not in "ZX?"
