import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import python_with
from ray_cluster import RayCluster
from testbed import need

HERE = Path(__file__).parent


@pytest.mark.frameworks
@pytest.mark.timeout(1200)
def test_areals_controllers_drive_the_scheduler():
    need()
    python = python_with("areal")
    with RayCluster(2, python) as hosts:  # no Ray is started, but AReaL loads it
        # AReaL looks for a route to a public address, unless the host's name gives it its own.
        for host in (hosts.login, *hosts.nodes):
            host.run("sh", "-c", 'echo "$0" > /proc/sys/kernel/hostname', host.address)
        nodes = json.dumps({node.name: node.prefix for node in hosts.nodes})
        thrift = {"OMP_NUM_THREADS": 1, "TORCHDYNAMO_DISABLE": 1}  # compiling the loss would take minutes
        there = hosts.on(hosts.login, TEST_HOSTS=nodes, AREAL_CACHE_DIR=hosts.home, **thrift)
        suite = [python, "-m", "pytest", "-p", "no:cacheprovider", HERE / "areal_suite.py"]
        assert subprocess.run([*there, *suite], cwd=hosts.home).returncode == 0


def test_an_unfit_release_is_refused_before_anything_is_imported_from_it(tmp_path):
    (tmp_path / "areal").mkdir()
    (tmp_path / "areal/api.py").write_text("class Scheduler:\n    def get_workers(self, role): ...\n")
    command = [sys.executable, "-c", "import shoal.integrations.areal"]
    ran = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert ran.stderr.count("Traceback") == 1
    assert "areal.api:Scheduler.get_workers does not take timeout" in ran.stderr
