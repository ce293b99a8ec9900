"""The folder that holds what a run leaves on disk. docs/architecture.md gives the format."""

import json
import os
import stat
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ._errors import Error

FORMAT = 1


def _runs_folder() -> str:
    if chosen := os.environ.get("SHOAL_RUNS_DIR"):
        os.makedirs(chosen, exist_ok=True)
        return os.path.abspath(chosen)
    folder = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"shoal-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    # Anyone could have made it, in a place that all users can write.
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise PermissionError(f"{folder} is not a folder of this user's")
    return os.path.abspath(folder)


class RunFolder:
    def __init__(self, name: str | None, host: str) -> None:
        self.run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.name = name or self.run
        self._record: dict[str, Any] = {
            "format": FORMAT,
            "name": self.name,
            "host": host,
            "pid": os.getpid(),
            "started": time.time(),
            "started_monotonic_ns": time.monotonic_ns(),
            "meshes": [],
        }
        try:
            self.path = os.path.join(_runs_folder(), self.run)
            os.mkdir(self.path, mode=0o700)
            self._save()
        except OSError as error:
            raise Error(
                f"could not make this run's folder: {error}. Set SHOAL_RUNS_DIR to another place."
            ) from None

    def add_mesh(self, name: str, shape: Mapping[str, int], workers: Sequence[int]) -> None:
        self._record["meshes"].append({"name": name, "shape": dict(shape), "workers": list(workers)})
        try:
            self._save()
        except OSError as error:
            os.write(2, f"shoal: could not update this run's record: {error}\n".encode(errors="replace"))

    def _save(self) -> None:
        path = os.path.join(self.path, "run.json")
        with open(path + ".new", "w", encoding="utf-8") as file:
            file.write(json.dumps(self._record))
        os.replace(path + ".new", path)
