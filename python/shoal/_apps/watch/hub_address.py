"""How to reach a job's hub. It travels in Ray's store, so the secret is in no variable, command or log."""

from __future__ import annotations

import json
import os
import socket
from typing import NamedTuple

from shoal._errors import Unreachable
from shoal._net import addresses, handshake

FILE = "network.json"
FOLDER_VARIABLE = "SHOAL_WATCH"  # the run's folder, for all that `shoal watch` starts


class HubAddress(NamedTuple):
    secret: str
    ports: dict[str, int]  # by address
    python: str  # one that has Shoal
    has_console: bool  # the hub can print beside the driver

    @classmethod
    def of(cls, text: str | bytes) -> HubAddress:
        return cls(*json.loads(text))

    def text(self) -> str:
        return json.dumps(self)

    def narrowed(self, rays_address: str) -> HubAddress:
        """To the address at which Ray's other nodes already reach the hub's host."""
        if rays_address not in self.ports or os.environ.get(addresses.OVERRIDE):
            return self
        return self._replace(ports={rays_address: self.ports[rays_address]})

    def dial(self, purpose: str) -> socket.socket:
        troubles = []
        for address, port in self.ports.items():
            try:
                return handshake.dial(address, port, bytes.fromhex(self.secret), purpose)
            except Unreachable as error:
                troubles.append(str(error))
        raise Unreachable("; ".join(troubles))


def read(folder: str) -> HubAddress:
    with open(os.path.join(folder, FILE), "rb") as file:
        return HubAddress.of(file.read())


def write(folder: str, address: HubAddress) -> None:
    with open(os.open(os.path.join(folder, FILE), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(address.text())
