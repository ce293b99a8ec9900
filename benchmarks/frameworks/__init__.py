import sys
from pathlib import Path

_TESTS = Path(__file__).parents[2] / "tests"
sys.path += map(str, [_TESTS / "hosts", _TESTS / "integrations", *(_TESTS / "integrations/jobs").glob("*/")])
