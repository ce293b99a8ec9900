"""What faults need of the machine, all made for this process alone: test hosts, a disk and a cgroup."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import time

from cgroups import Cgroup
from hosts.testbed import Testbed

MIB = 1 << 20
NODES = {"local": 0, "hosts": 3, "chain": 5}  # for each place that a run can be in; the last is a spare


def _may_unshare(kind, *programs):
    return all(map(shutil.which, ("unshare", *programs))) and (
        subprocess.run(["unshare", kind, "true"], capture_output=True).returncode == 0
    )


class Disk:
    """A tmpfs that only one process's mount namespace has, and that ends with this process."""

    def __init__(self, folder):
        folder.mkdir()
        script = 'mount -t tmpfs -o size=16m chaos "$0" && echo up && exec cat'
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        command = ["unshare", "--mount", "sh", "-c", script, folder]
        self._holder = subprocess.Popen(command, process_group=0, **pipes)
        assert self._holder.stdout.readline() == b"up\n"
        self.path = f"/proc/{self._holder.pid}/root{folder}"

    @contextlib.contextmanager
    def full(self):
        with open(filler := f"{self.path}/filler", "wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(MIB))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        try:
            yield
        finally:
            os.unlink(filler)

    def close(self):
        self._holder.communicate()


class Stage(contextlib.ExitStack):
    """`bed`, `disk` and `cgroup` are None where this user cannot make them."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.bed = self.disk = self.cgroup = None
        self._healed = 0.0

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            if _may_unshare("--net", "ip", "nsenter", "nft", "tc", "setsid"):
                self.bed = self.enter_context(Testbed(max(NODES.values())))
            if _may_unshare("--mount", "mount"):
                self.disk = self.enter_context(contextlib.closing(Disk(self.folder / "disk")))
            with contextlib.suppress(OSError):
                self.cgroup = self.enter_context(contextlib.closing(Cgroup("memory")))
            undo.pop_all()
        return self

    def nodes_of(self, place):
        return self.bed.nodes[: NODES[place]]

    def host_variables(self, place):
        # In sessions of their own, as on real hosts, which the driver's Ctrl-C does not reach.
        prefixes = {node.name: [*node.prefix, "setsid"] for node in self.nodes_of(place)}
        return {"TEST_HOSTS": json.dumps(prefixes)}

    def node(self, name):
        return next(node for node in self.bed.nodes if node.name == name)

    def cut_briefly(self, node, others, seconds):
        """The kernel ends it, so that a slow test cannot make a short partition long."""
        addresses = ", ".join(f"{other.address} timeout {round(seconds * 1000)}ms" for other in others)
        rules = f"""
            flush ruleset
            table inet brief {{
                set peers {{ type ipv4_addr; flags timeout; elements = {{ {addresses} }}; }}
                chain in {{ type filter hook input priority 0; ip saddr @peers drop; }}
            }}
        """
        # The kernels probe each other once a second, and cuts that hit every probe make one long one.
        time.sleep(max(0, self._healed + 1.2 - time.monotonic()))
        node.run("nft", "-f", "-", input=rules)
        time.sleep(seconds)
        self._healed = time.monotonic()

    @contextlib.contextmanager
    def memory_left(self, size):
        used = int(self.cgroup.file("memory.usage_in_bytes", "memory.current").read_text())
        limit = self.cgroup.file("memory.limit_in_bytes", "memory.max")
        unlimited = limit.read_text()
        limit.write_text(str(used + size))
        try:
            yield
        finally:
            limit.write_text(unlimited)
