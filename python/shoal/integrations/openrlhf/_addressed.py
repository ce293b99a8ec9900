"""A py_executable for Ray, which gives a worker a real address where its node has published the wildcard.

Its arguments are another node's address, and then the worker's command.
"""

import os
import sys

from .._network import address_toward

WILDCARD = "0.0.0.0"

if __name__ == "__main__":
    peer, *command = sys.argv[1:]
    if (given := f"--node-ip-address={WILDCARD}") in command:
        command[command.index(given)] = f"--node-ip-address={address_toward(peer)}"
    os.execvp(command[0], command)
