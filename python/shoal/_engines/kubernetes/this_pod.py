"""What a pod is told of itself and its job, through variables that the manifest sets."""

import os
from typing import NamedTuple

from shoal._errors import Error

PREFIX = "SHOAL_POD_"

TERMINATED = 143
# A pod that ends with one of these is replaced, and any other code but 0 fails the job. A container engine
# gives the first to what it could not start, and the last to what it finds dead after its node has restarted.
REPLACED = 128, 137, TERMINATED, 255


class JobSettings(NamedTuple):
    job: str  # its name, which its Secret has too
    nodes: int
    max_nodes: int
    requeue: int  # 1 or 0
    grace: int  # seconds from SIGTERM to SIGKILL
    pending_timeout: int

    def runs_command(self, failures: int, disruptions: int) -> bool:
        """Of a driver's pod, given how those before it ended. A Job replaces all its pods alike."""
        return not failures and (bool(self.requeue) or not disruptions)


class ThisPod(NamedTuple):
    settings: JobSettings
    name: str
    namespace: str
    address: str
    number: int  # its completion index
    failures: int
    disruptions: int


def is_drivers() -> bool:
    return os.environ.get(f"{PREFIX}INDEX") == "0"


def this_pod() -> ThisPod:
    def text(name: str) -> str:
        if (value := os.environ.get(variable := PREFIX + name.upper())) is None:
            raise Error(
                f"this is no pod of a Shoal job, since {variable} is not set. "
                "Run the program with `shoal submit --engine kubernetes`."
            )
        return value

    def number(name: str) -> int:
        return int(text(name) or 0)

    settings = JobSettings(text("job"), *map(number, JobSettings._fields[1:]))
    counts = map(number, ("index", "failures", "disruptions"))
    return ThisPod(settings, text("name"), text("namespace"), text("address"), *counts)
