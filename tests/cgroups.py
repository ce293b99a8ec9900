"""A control group under this process's own, in version 1 or 2."""

import contextlib
import os
import time
from pathlib import Path


class Cgroup:
    def __init__(self, controller):
        """Raises OSError where this user cannot make one."""
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = {name: group for names, group in own.items() for name in names.split(",")}
        self._is_unified = controller not in own
        parent = own.get("", "") if self._is_unified else f"/{controller}{own[controller]}"
        self._folder = Path(f"/sys/fs/cgroup{parent}", f"shoal-test-{os.getpid()}-{os.urandom(2).hex()}")
        self._folder.mkdir()
        if self._is_unified and not any(self._folder.glob(f"{controller}.max*")):
            self._folder.rmdir()
            raise OSError(f"{self._folder.parent} gives its groups no {controller} controller")
        for swap in ("memory.swappiness", "memory.swap.max"):
            with contextlib.suppress(OSError):
                (self._folder / swap).write_text("0")

    def file(self, *names):
        """Given its names in versions 1 and 2."""
        return self._folder / names[self._is_unified]

    def join(self):
        (self._folder / "cgroup.procs").write_text(str(os.getpid()))

    def close(self):
        while (self._folder / "cgroup.procs").read_text():
            time.sleep(0.01)
        self._folder.rmdir()
