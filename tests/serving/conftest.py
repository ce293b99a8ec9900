import pytest
from serving_actors import Member


@pytest.fixture
def spawn(cluster):
    """Meshes that end with the test."""
    meshes = []

    def spawn(shape=1, start=None, **options):
        meshes.append(cluster.spawn(Member, shape, **options)(start))
        return meshes[-1]

    yield spawn
    for mesh in meshes:
        mesh.stop(wait=False)


@pytest.fixture
def queue(cluster, request):
    return lambda **limits: cluster.queue(request.node.name, **limits)
