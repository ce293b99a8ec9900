"""Where environments are kept.

KEY/              a whole environment; it gets this name by a rename, and loses it by one
KEY.lock          locked by whoever builds or removes KEY
KEY.*.partial/    on its way in or out; with the lock free, the remains of a killed process
"""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

KEY_LENGTH = 24


def environments_folder() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("SHOAL_ENVIRONMENTS_DIR")
    return os.path.abspath(chosen or os.path.join(cache, "shoal", "environments"))


def key_of(specification: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(specification, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def interpreter_of(folder: str, specification: Mapping[str, Any]) -> str:
    """The path exists if and only if the environment is whole."""
    return interpreter_in(os.path.join(folder, key_of(specification)))


def interpreter_in(prefix: str) -> str:
    return os.path.join(prefix, "bin", "python")
