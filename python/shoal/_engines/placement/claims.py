"""Tells a host's other runs which of its GPUs this run has. All of this runs on that host.

A claim is a few names in the kernel's abstract namespace for Unix sockets, so it ends with its process and
needs no file. Nothing listens on them. Each GPU has a *label* for every mesh that uses it, which any run can
list, and one *lock*, which settles it when two runs choose that GPU at the same moment.
"""

import errno
import os
import re
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

from shoal._util.words import printable

from ..hosts.gpus import hardware_of
from ..hosts.host import ThisHost

# An address has 107 bytes in all.
_PREFIX, _KEY_BYTES, _MESH_BYTES, _RUN_NAME_BYTES = b"shoal-gpu/", 8, 30, 24
_LABEL = re.compile(rb"(?m) @%b([0-9a-f]+)\t([^\t\n]+)\t([^\t\n]+)\t([^\t\n]+)$" % _PREFIX)


class Claim(NamedTuple):
    run: str
    run_name: str
    mesh: str
    number: int  # within its run


_lock = threading.Lock()
# By run and address. A mesh takes over from one of its run that is still stopping, so both may need one.
_bound: dict[tuple[str, bytes], tuple[socket.socket, set[Claim]]] = {}


def held_by_others(_: ThisHost, run: str, gpus: Sequence[str]) -> dict[str, list[str]]:
    """For each of these GPUs that other runs have, who has it, in words."""
    by_key = {_key_of(gpu): gpu for gpu in gpus}
    with open("/proc/net/unix", "rb") as sockets:
        labels = sorted(set(_LABEL.findall(sockets.read())))
    users: dict[str, list[str]] = {}
    for key, *words in labels:
        other, mesh, name = (printable(word.decode(errors="ignore")) for word in words)
        if key in by_key and other != run:
            called = "" if name == other else f" ({name})"
            users.setdefault(by_key[key], []).append(f"'{mesh}' of run {other}{called}")
    return users


def take(_: ThisHost, claim: Claim, gpus: Sequence[str], shares: bool) -> bool:
    """False if another run was quicker. Whatever was taken stays so until `drop`."""
    words = claim.run.encode(), claim.mesh.encode()[:_MESH_BYTES], claim.run_name.encode()[:_RUN_NAME_BYTES]
    locks = [b"\0" + _PREFIX + _key_of(gpu) for gpu in gpus]
    with _lock:
        return all(
            _bind(claim, b"\t".join([lock, *words])) and (_bind(claim, lock) or shares) for lock in locks
        )


def drop(_: ThisHost, claim: Claim) -> None:
    with _lock:
        for key, (bound, claims) in list(_bound.items()):
            claims.discard(claim)
            if not claims:
                del _bound[key]
                bound.close()


def _bind(claim: Claim, address: bytes) -> bool:
    if (claim.run, address) not in _bound:
        bound = socket.socket(socket.AF_UNIX)
        try:
            bound.bind(address)
        except OSError as error:
            bound.close()
            if error.errno == errno.EADDRINUSE:
                return False
            raise
        _bound[claim.run, address] = bound, set()
    _bound[claim.run, address][1].add(claim)
    return True


def _key_of(gpu: str) -> bytes:
    """The same for runs that compete for one GPU, whatever their masks call it."""
    import hashlib  # slow, and many runs want no GPU

    # SLURM decides between its jobs, and a run inside a worker has its GPUs from that worker's run.
    job, outer_run = os.environ.get("SLURM_JOB_ID"), os.environ.get("SHOAL_RUN")
    # A name that no driver knows, as in a test, is only that of one job or of one set of runs.
    device = hardware_of(gpu) or (gpu, job or (os.getuid(), os.environ.get("SHOAL_RUNS_DIR")))
    return hashlib.sha256(ascii((job, outer_run, device)).encode()).digest()[:_KEY_BYTES].hex().encode()


def _forget_in_fork() -> None:
    """Or a data loader that outlives its driver would keep the GPUs taken."""
    global _lock
    _lock = threading.Lock()
    while _bound:
        _bound.popitem()[1][0].close()


os.register_at_fork(after_in_child=_forget_in_fork)
