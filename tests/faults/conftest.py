import pytest


@pytest.fixture(autouse=True)
def own_runs(runs):
    pass
