import cloudpickle
import pytest
from call_actors import Async, Gate, Plain


@pytest.fixture(scope="module", autouse=True)
def _tests_travel_by_value(request):
    """Spares workers from importing a test module, and pytest with it."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def spawn(cluster):
    """As `cluster.spawn`, for meshes that end with the test."""
    meshes = []

    def spawn(*options, **named_options):
        def launch(*args, **kwargs):
            meshes.append(cluster.spawn(*options, **named_options)(*args, **kwargs))
            return meshes[-1]

        return launch

    yield spawn
    for mesh in meshes:
        mesh.stop()


@pytest.fixture(scope="module")
def _four(cluster):
    return cluster.spawn(Plain, 4, name="four")()


@pytest.fixture
def four(_four):
    _four.all(Plain.take_log)().result()
    return _four


@pytest.fixture(scope="module")
def _grid(cluster):
    return cluster.spawn(Plain, {"dp": 2, "tp": 2}, name="grid")()


@pytest.fixture
def grid(_grid):
    _grid.all(Plain.take_log)().result()
    return _grid


@pytest.fixture(scope="module")
def _concurrent(cluster):
    return cluster.spawn(Async, name="concurrent")()


@pytest.fixture
def concurrent(_concurrent):
    _concurrent.all(Plain.take_log)().result()
    return _concurrent
