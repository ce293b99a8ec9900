"""Calls, data and diagnosis between test hosts."""

from pathlib import Path

MIB = 2**20
SUITE = [
    "-m",
    "pytest",
    "-x",
    "-p",
    "no:cacheprovider",
    "--basetemp=t",
    str(Path(__file__).with_name("mesh_suite.py")),
]


def test_the_mesh_suite_on_this_machine(python, monkeypatch):
    monkeypatch.setenv("SHOAL_EXPECTED_ENGINE", "local")
    run = python(*SUITE)
    output = run.process.stdout.read()
    assert run.process.wait() == 0, output


def test_the_mesh_suite_on_two_other_hosts(bed, on_hosts, monkeypatch):
    monkeypatch.setenv("SHOAL_EXPECTED_ENGINE", "plain")
    run = on_hosts(bed, *SUITE, nodes=bed.nodes[:2])
    output = run.process.stdout.read()
    assert run.process.wait() == 0, output
    assert all(node.traffic()[0] > 8 * MIB for node in bed.nodes[:2])
