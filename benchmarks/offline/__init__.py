"""IQL on a task that needs stitching: Shoal beside cloning, d3rlpy and RLlib."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "integrations"))  # frameworks
