"""An engine that starts stewards straight on test hosts, for what does not depend on Ray or SLURM.

The driver must itself be on a test host. TEST_HOSTS holds, for each node, the words that run a command there.
"""

import json
import os
import subprocess
from unittest import mock

import shoal
from shoal._engines.engine import Engine
from shoal._engines.hosts.registry import steward_command


class PlainEngine(Engine):
    def __init__(self, fleet, with_driver):
        super().__init__(fleet)
        prefixes = json.loads(os.environ["TEST_HOSTS"])
        self.stewards = {}
        for name, prefix in prefixes.items():
            steward = subprocess.Popen([*prefix, *steward_command(name)], stdin=subprocess.PIPE)
            with steward.stdin:
                steward.stdin.write(fleet.invitation())
            self.stewards[name] = steward
        self.hosts = [fleet.own_host] * with_driver + fleet.admit(sorted(prefixes), self._check)

    def _check(self, missing):
        if ended := [name for name in missing if self.stewards[name].poll() is not None]:
            raise shoal.Error(f"the steward on {ended[0]} has ended")


def start(with_driver=False, **options):
    """With `with_driver`, the driver's host takes workers too, and is the first."""
    with mock.patch(
        "shoal._engines.choice.start_engine", lambda _, fleet, __: PlainEngine(fleet, with_driver)
    ):
        return shoal.start(**options)
