import os

import pytest
from hypothesis import HealthCheck, settings


@pytest.fixture(scope="session")
def fuzzing():
    """The same few examples each time, unless `make fuzz` asks for many new ones."""
    many = int(os.environ.get("SHOAL_FUZZ_EXAMPLES", 0))
    return settings(
        max_examples=many or 60,
        derandomize=not many,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
