import signal

from host_programs import command, outlast_an_earlier_runs_grace


def test_a_driver_has_the_longest_grace_of_its_runs(python):
    driver = python(*command(outlast_an_earlier_runs_grace)[1:])
    driver.expect('shown "training"')
    driver.process.terminate()
    assert "saved" in driver.finish(128 + signal.SIGTERM)
