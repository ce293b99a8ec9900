from pathlib import Path

import pacing
import pytest
from prelude import Actor, forever
from scripting import script_of

import shoal

TESTS = Path(__file__).parent


def output_of_pytest(program, python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    plugins = "-p", "timeout", "-p", "pacing"
    return python("-m", "pytest", *plugins, files={"test_hang.py": script_of(program)}).finish(1)


def test_a_test_that_hangs_fails_with_the_doctors_report(python, runs, monkeypatch):
    def program():
        @pytest.mark.timeout(3)
        def test_hang():
            with shoal.start() as cluster:
                cluster.spawn(Actor, 1, name="stuck")().one(Actor.run)(forever).result()

    output = output_of_pytest(program, python, monkeypatch)
    failure, report = output.split("Captured doctor call")[:2]
    assert "Timeout" in failure
    assert "stuck[0]" in report
    assert "in forever" in report


def test_a_fixture_that_hangs_after_a_failure_ends_too(python, runs, monkeypatch):
    def program():
        @pytest.fixture
        def stuck():
            yield
            forever()

        @pytest.mark.timeout(0.5)
        @pytest.mark.usefixtures("stuck")
        def test_failure():
            raise ValueError

    assert "1 failed, 1 error" in output_of_pytest(program, python, monkeypatch)


def test_the_longest_files_exist():
    assert set(pacing.LONGEST_FILES) <= {file.name for file in TESTS.rglob("test_*.py")}
