import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "async_loop.py"


def test_the_asynchronous_loop_learns_through_its_faults():
    ran = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    rewards, sizes = zip(*re.findall(r"reward ([\d.]+), (\d+) samplers", ran.stdout), strict=True)
    assert float(rewards[-1]) > 0.7  # from 0.1
    assert (sizes[0], sizes[3], sizes[-1]) == ("2", "3", "2")
