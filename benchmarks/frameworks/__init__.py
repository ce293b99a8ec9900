import sys
from pathlib import Path

_TESTS = Path(__file__).parents[2] / "tests"
_JOBS = [_TESTS / "integrations" / "jobs" / name for name in ("openrlhf", "areal", "roll")]
sys.path += map(str, [_TESTS / "hosts", _TESTS / "integrations", *_JOBS])
