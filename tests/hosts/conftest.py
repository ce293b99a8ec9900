import json
from pathlib import Path

import plain_engine
import pytest
from prelude import start
from scripting import script_of
from slurm_cluster import SlurmCluster
from testbed import Testbed, need

HERE = Path(__file__).parent


@pytest.fixture
def bed():
    need("nft")
    with Testbed(3) as bed:
        yield bed


@pytest.fixture(scope="module")
def shared_slurm():
    with SlurmCluster() as slurm:
        yield slurm


@pytest.fixture
def slurm(shared_slurm):
    yield shared_slurm
    shared_slurm.clear()


@pytest.fixture
def on_hosts(python, monkeypatch):
    """Starts an interpreter on the login host, in which `plain_engine.start()` has these nodes.

    `variables` gives some of them, by name, variables of their own.
    """

    def on_hosts(bed, *arguments, nodes=None, variables=(), files=()):
        def prefix(node):
            own = dict(variables).get(node.name, {})
            return [*node.prefix, "env", *(f"{name}={value}" for name, value in own.items())]

        monkeypatch.setenv("TEST_HOSTS", json.dumps({node.name: prefix(node) for node in nodes or bed.nodes}))
        monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=":")
        return python(*arguments, files=files, prepare=bed.login.enter)

    return on_hosts


@pytest.fixture
def across(on_hosts):
    """As `drive`, with the cluster's workers on the nodes."""

    def across(bed, program, nodes=None, variables=(), **options):
        def begin():
            start(plain_engine.start, **options)

        files = {"main.py": script_of(begin, program)}
        return on_hosts(bed, "main.py", nodes=nodes, variables=variables, files=files)

    return across
