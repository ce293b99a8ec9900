"""Keeps a trial's traffic on loopback and its files in a temporary home.

Run as a program inside a new network namespace, it brings loopback up and becomes the given command.
"""

import fcntl
import os
import site
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS = 0x8914
IFF_UP = 1

SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for a route to a public address
    "RAY_CGRAPH_get_timeout": "100",  # a graph's first run, in the warm-up, takes seconds for each actor
    # Monarch's telemetry.
    "ENABLE_OTEL_METRICS": "false",
    "ENABLE_OTEL_TRACING": "false",
    "ENABLE_RECORDER_TRACING": "false",
    "ENABLE_SQLITE_TRACING": "false",
    "MONARCH_FILE_LOG": "error",
}


class NoNamespace(Exception):
    pass


def namespace_prefix() -> list[str]:
    """Returns the words that run a command in a network namespace of its own."""
    reason = ""
    for privilege in ([], ["--user", "--map-root-user"]):
        prefix = ["unshare", *privilege, "--net", sys.executable, "-I", __file__]
        try:
            probe = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
        except OSError as error:
            raise NoNamespace(str(error)) from error
        if probe.returncode == 0:
            return prefix
        reason = probe.stderr.strip().rpartition("\n")[2]
    raise NoNamespace(reason)


def prepare_home(home: Path) -> dict[str, str]:
    """Returns the environment of a trial that lives in `home`."""
    # Without this file Ray asks cloud metadata addresses where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **inherited,
        **SETTINGS,
        **dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], str(home)),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUSERBASE": site.getuserbase(),
    }


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
