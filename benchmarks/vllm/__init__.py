import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[2] / "tests" / folder) for folder in ("hosts", "integrations")]
