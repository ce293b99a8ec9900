from pathlib import Path

import pacing
import pytest
from prelude import Actor, forever
from scripting import script_of

import shoal

TESTS = Path(__file__).parent


def test_a_test_that_hangs_fails_with_the_doctors_report(python, runs, monkeypatch):
    def program():
        @pytest.mark.timeout(3)
        def test_hang():
            with shoal.start() as cluster:
                cluster.spawn(Actor, 1, name="stuck")().one(Actor.run)(forever).result()

    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    plugins = "-p", "timeout", "-p", "pacing"
    output = python("-m", "pytest", *plugins, files={"test_hang.py": script_of(program)}).finish(1)
    failure, report = output.split("Captured doctor call")[:2]
    assert "Timeout" in failure
    assert "stuck[0]" in report
    assert "in forever" in report


def test_the_longest_files_exist():
    assert set(pacing.LONGEST_FILES) <= {file.name for file in TESTS.rglob("test_*.py")}
