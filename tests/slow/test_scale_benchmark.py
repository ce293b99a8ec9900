"""The simulation still fits the product: a tiny run of each kind of host gets through all its steps."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_simulated_and_real_hosts_give_every_figure(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "hosts")
    from testbed import need

    need("cmake", "ninja")
    figures = tmp_path / "figures.json"
    sizes = ["--simulated", "18", "--real", "2"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.scale", *sizes, "--json", figures], cwd=ROOT, check=True
    )
    columns = json.loads(figures.read_text())["rows"]
    assert [(column["kind"], column["hosts"]) for column in columns] == [("real", 2), ("simulated", 18)]
    assert all(cell["value"] > 0 for column in columns for cell in column["cells"].values())
