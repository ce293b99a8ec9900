"""What users' code does wrong, by name."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path


def suffer(mishap, marker=None):
    match mishap:
        case "raise":
            raise ValueError("out of paper")
        case "exit":
            sys.exit(3)
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sleep":
            time.sleep(600)
        case "spin":
            while True:
                pass
        case "freeze":  # with the interpreter's lock
            ctypes.PyDLL(None).sleep(600)
        case "wait" if not Path(marker).exists():  # to be killed, the first time only
            Path(f"{marker}.part").write_text(str(os.getpid()))
            Path(f"{marker}.part").rename(marker)
            time.sleep(600)
