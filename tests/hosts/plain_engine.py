"""An engine that starts host daemons straight on test hosts, for what does not depend on Ray or SLURM.

The driver must itself be on a test host. TEST_HOSTS holds, for each node, the words that run a command there.
"""

import json
import os
import subprocess
from unittest import mock

import shoal
from shoal._engines.engine import Engine
from shoal._engines.hosts import registry as registry_module
from shoal._engines.hosts.registry import daemon_command
from shoal._util import timeouts

WITHOUT_TLS = os.path.join(os.path.dirname(__file__), "without_tls")  # for PYTHONPATH

# Test hosts share a kernel, which takes a connection at once or never.
_IMPATIENT = "from shoal._net import handshake; handshake.CONNECT_SECONDS = 1; daemon.main("


class PlainEngine(Engine):
    def __init__(self, registry, with_driver):
        super().__init__(registry)
        prefixes = json.loads(os.environ["TEST_HOSTS"])
        self.daemons = {}
        for name, prefix in prefixes.items():
            command = [word.replace("daemon.main(", _IMPATIENT) for word in daemon_command(name)]
            daemon = subprocess.Popen([*prefix, *command], stdin=subprocess.PIPE)
            with daemon.stdin:
                daemon.stdin.write(registry.join_config())
            self.daemons[name] = daemon
        self.hosts = [registry.own_host] * with_driver + registry.admit(sorted(prefixes), self._check)

    def _check(self, missing):
        if ended := [name for name in missing if self.daemons[name].poll() is not None]:
            raise shoal.Error(f"the host daemon on {ended[0]} has ended")


def start(with_driver=False, fanout=None, **options):
    """With `with_driver`, the driver's host takes workers too, and is the first.

    With `fanout`, or TEST_FANOUT for all tests, a few hosts make a deep tree.
    """
    registry_module.FANOUT = fanout or int(os.environ.get("TEST_FANOUT", registry_module.FANOUT))
    with mock.patch(
        "shoal._engines.choice.start_engine", lambda _, registry, __: PlainEngine(registry, with_driver)
    ):
        return shoal.start(**options)


def shorten(host, timeout, seconds):
    """For `Host.run`."""
    assert getattr(timeouts, timeout) > seconds
    setattr(timeouts, timeout, seconds)
