import pytest

from shoal._engines.placement.variables import THREAD_VARIABLES
from shoal._util.variable_names import MASKS


@pytest.fixture(autouse=True)
def plain_shell(monkeypatch):
    for name in (*MASKS, *THREAD_VARIABLES, "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def spawn(cluster):
    """Spawns Probes, and stops them after the test."""
    from probes import Probe

    made = []

    def spawn(shape=1, actor=Probe, **options):
        made.append(cluster.spawn(actor, shape, **options)())
        return made[-1]

    yield spawn
    for mesh in reversed(made):
        mesh.stop()
