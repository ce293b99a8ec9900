"""No program ends with status 0 after losing work."""

import json
import signal
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("ending_programs.py")


def test_a_normal_end_waits_for_calls_and_says_for_which(python):
    names = [
        "saves_at_the_end_of_a_block",
        "saves_at_exit",
        "saves_before_exiting_with_0",
        "saves_before_its_mesh_stops",
        "saves_before_a_guest_leaves",
        "saves_through_a_worker",
        "saves_by_a_call_that_is_made_during_the_wait",
    ]
    drivers = {name: python(PROGRAMS, name) for name in names}  # together, since each waits for seconds
    for name, driver in drivers.items():
        driver.wait_for_stderr("waiting for 1 call before")
        assert "\n  save" in driver.stderr, name
        (driver.folder / "open").touch()
        driver.finish()
        assert (driver.folder / "saved").exists(), name


def test_it_does_not_wait_for_what_was_given_up_nor_after_an_exception(python):
    given_up, raising = python(PROGRAMS, "gives_up"), python(PROGRAMS, "raises")
    given_up.finish()
    raising.finish(1)
    assert raising.stderr.endswith("KeyError: 'mine'\n")
    assert "waiting for" not in given_up.stderr + raising.stderr


def test_a_signal_ends_the_wait_and_the_program_fails(python):
    cases = [
        (python(PROGRAMS, "hangs_in_a_block"), signal.SIGINT, -signal.SIGINT),
        (python(PROGRAMS, "hangs_at_exit"), signal.SIGINT, 130),
        (python(PROGRAMS, "hangs_at_exit"), signal.SIGTERM, 143),
    ]
    for driver, number, _ in cases:
        driver.wait_for_stderr("waiting for 1 call before the run stops")
        driver.process.send_signal(number)
    for driver, _, code in cases:
        driver.finish(code)
        assert "was stopped before it finished hang()" in driver.stderr


def test_calls_that_make_each_other_for_ever_fail_the_end_after_stall_after(python):
    driver = python(PROGRAMS, "stalls")
    driver.finish(1)
    assert "shoal.Error: the run was stopped with" in driver.stderr
    assert "without progress:\n  tick(), call 1." in driver.stderr


def test_a_queue_that_moves_is_waited_for_beyond_stall_after(python):
    python(PROGRAMS, "is_slow_but_steady").finish()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("drops_a_failure", "trainer[0]"),
        ("holds_a_failure", "OSError: the disk is full"),
        ("drops_a_failure_at_exit", "failed in fail()"),
        ("drops_a_failure_in_a_worker", "other[0]"),
        ("drops_a_failure_that_it_passed_on", "failed in fail()"),
        ("drops_a_death", "crash(), call 2, was lost: trainer[0]"),
        ("calls_a_stopped_mesh", "save(), call 2, was lost: mesh 'trainer' was stopped"),
        ("restarts_under_a_call", "nap(), call 2, was lost: trainer[0] was restarted"),
        ("fails_in_a_hook", "the __shoal_shutdown__() of closing[0] failed"),
        ("drops_a_failure_inside_a_handler", "failed in fail()"),
        ("holds_a_failure_in_a_child", "failed in fail()"),
        ("calls_a_worker_that_died_while_idle", "save(), call 2, was lost: trainer[0]"),
    ],
)
def test_an_error_that_nobody_read_fails_the_program(python, name, cause):
    driver = python(PROGRAMS, name)
    assert driver.finish(1) == ""
    _, verdict = driver.stderr.split("shoal.Error: a call failed, and nobody read its error:")
    assert cause in verdict


def test_such_a_run_is_on_record_as_failed(python, runs):
    python(PROGRAMS, "drops_a_failure").finish(1)
    (record,) = runs.glob("*/run.json")
    assert "nobody read its error" in json.loads(record.read_text())["error"]


def test_the_programs_own_status_stands(python):
    python(PROGRAMS, "has_its_own_status").finish(7)


def test_reading_passing_on_cancelling_or_closing_settles_an_error(python):
    python(PROGRAMS, "handles_every_failure").finish()
