"""Real Ray nodes on test hosts.

Ray asks cloud metadata addresses where it is, unless its HOME holds ray_bootstrap_config.yaml. So every
process that loads Ray is started from here: with that HOME, and on a test host, which has no way out.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed import Testbed

PORT = 6379


class RayCluster(contextlib.ExitStack):
    """Test hosts, on which `start` starts Ray's nodes. The first of them is the head."""

    def __init__(self, count, python=sys.executable):
        super().__init__()
        self._count, self.python = count, str(python)
        self.address = self._heads_note = None

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.home = Path(tempfile.mkdtemp(prefix="ray"))  # short, since Ray's sockets are under it
            self.callback(shutil.rmtree, self.home, ignore_errors=True)
            (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            (self.home / ".ray").mkdir()
            (self.home / ".ray" / "auth_token").write_text(os.urandom(32).hex())
            self.bed = self.enter_context(Testbed(self._count))
            self.login, self.nodes = self.bed.login, self.bed.nodes
            undo.pop_all()
        return self

    def on(self, machine, **variables):
        """The words that run a command there. A variable that is None is left unset."""
        variables = {
            "RAY_ADDRESS": self.address,
            **variables,
            "HOME": self.home,
            "TMPDIR": self.home,
            "RAY_TMPDIR": self.home,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 1,
            "HF_HUB_OFFLINE": 1,
        }
        unset = [name for name in os.environ if name.lower().endswith("_proxy")]
        unset += [name for name, value in variables.items() if value is None]
        settings = [f"{name}={value}" for name, value in variables.items() if value is not None]
        return [*machine.prefix, "env", *(f"--unset={name}" for name in unset), *settings]

    def ray(self, machine, *arguments, under=(), **variables):
        """Runs the `ray` command."""
        command = [*self.on(machine, **variables), *under, self.python, "-m", "ray.scripts.scripts"]
        command += arguments
        with tempfile.TemporaryFile("w+") as output:  # which the daemons keep open
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=self.home
            )
            output.seek(0)
            text = output.read()
        assert done.returncode == 0, text
        return text

    def start(self, machine, *options, cpus=4, gpus=0, resources=(), address=None, **variables):
        role = [f"--address={self.address}"] if self.address else ["--head", f"--port={PORT}"]
        if not self.address and "--include-dashboard=true" not in options:
            role.append("--include-dashboard=false")
        self.ray(
            machine,
            "start",
            *role,
            f"--node-ip-address={address or machine.address}",
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(dict(resources))}",
            f"--object-store-memory={80 * 2**20}",
            *options,
            under=self._with_own_copies() if self.address else (),
            RAY_ADDRESS=None,
            RAY_enable_worker_prestart=0,
            RAY_prestart_worker_first_driver=0,
            RAY_DASHBOARD_STARTUP_TIMEOUT_S=200,
            RAY_worker_niceness=1,  # at the usual 15, they starve on a busy machine
            **variables,
        )
        self.address = self.address or f"{machine.address}:{PORT}"
        # Older drivers read their own address here. Hosts share their files, and drivers run on the head.
        for note in self.home.glob("ray/session_latest/node_ip_address.json"):
            self._heads_note = self._heads_note or note.read_text()
            note.write_text(self._heads_note)

    def _with_own_copies(self):
        """Of runtime environments. A node that unpacks one first deletes what it finds in that place."""
        folder = self.home / "ray/session_latest/runtime_resources"
        return ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', folder]
