"""Calls and weight pushes between test hosts."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "hosts"))  # testbed, plain_engine and ray_cluster
