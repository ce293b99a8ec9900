"""The driver's costs with up to 1,280 simulated hosts, beside real test hosts at a size that both reach."""

import sys
from pathlib import Path

_TESTS = Path(__file__).parents[2] / "tests"
sys.path += [str(_TESTS), str(_TESTS / "hosts")]  # cgroups and testbed
