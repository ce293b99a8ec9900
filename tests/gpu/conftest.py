"""With SHOAL_TEST_DEVICE=cuda these tests use the GPU, as `make test-gpu` has them do. Else, a stand-in."""

import os

import pytest
from forking import forked


def pytest_runtest_logreport(report):
    """Pytest itself shows failures only at its end, which a run that is cut short never reaches."""
    path = os.environ.get("SHOAL_TEST_RESULTS")
    if path and "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        with open(path, "a") as results:
            print(f"{report.outcome.upper()} {report.nodeid} ({report.duration:.1f} s)", file=results)
            if not report.passed:
                print(report.longreprtext, report.capstdout, report.capstderr, sep="\n", file=results)


@pytest.fixture
def spawn(cluster):
    """Starts workers for this test alone."""
    made = []

    def spawn(*args, **options):
        made.append(_spawn(cluster, *args, **options))
        return made[-1]

    yield spawn
    for mesh in reversed(made):
        mesh.stop(wait=False)


@pytest.fixture(scope="module")
def shared_meshes():
    return []


@pytest.fixture
def meshes(request, cluster, shared_meshes):
    """Two meshes of two. A failure may leave them stuck or with CUDA broken, so it replaces them."""
    if not shared_meshes:
        shared_meshes[:] = _spawn(cluster, 2), _spawn(cluster, 2)
    failures = request.session.testsfailed
    made, shared_meshes[:] = list(shared_meshes), []
    for mesh in made:
        mesh.all("reset")().result()
    yield made
    if request.session.testsfailed == failures:
        shared_meshes[:] = made
    else:
        for mesh in made:
            mesh.stop(wait=False)


def _spawn(cluster, size=1, *, actor=None, arguments=(), **options):
    from gpu_actors import IS_REAL, NCCL_SETTINGS, Worker

    if "inside" not in options:
        env = NCCL_SETTINGS | options.get("env", {})
        options |= {"threads": 1, "env": env} if IS_REAL else forked("gpu_actors", "sharded_model", env=env)
    return cluster.spawn(actor or Worker, size, **options)(*arguments)
