"""What a process needs to reach the run's other hosts.

It lies in a file in the host's run folder, so that the secret is in no variable and no command line.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

_FILE = "network.json"


class RunNetwork(NamedTuple):
    secret: bytes
    host: int  # this host's number in the run; the driver's is 0
    address: str  # at which the others reach it
    lost_after: float
    listen_addresses: dict[str, tuple[str, int]]  # on the driver's host: the other hosts' listeners, by name
    driver: tuple[str, int] | None = None  # on the other hosts: the driver's listener

    @classmethod
    def of(cls, folder: str) -> RunNetwork | None:
        """None while the run has one host."""
        try:
            with open(os.path.join(folder, _FILE), "rb") as file:
                text = file.read()
        except FileNotFoundError:
            return None
        import json  # slow, and every worker that pickles asks

        record = json.loads(text)
        return cls(**record | {"secret": bytes.fromhex(record["secret"])})

    def save(self, folder: str) -> None:
        import json

        path = os.path.join(folder, _FILE)
        with open(os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(self._asdict() | {"secret": self.secret.hex()}, file)
        os.replace(path + ".new", path)


def forget(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, _FILE))
