"""`shoal check`. test_slurm.py runs it in an allocation."""

import importlib.metadata
import json
import platform
import re
import sys
from unittest import mock

import plain_engine
import pytest
from scripting import script_of

import shoal
from shoal._apps.check.findings import findings_of
from shoal._apps.check.measuring import Measurements
from shoal._apps.check.probes import HostInfo
from shoal._cli import check, main
from shoal._engines.hosts.host import ThisHost

MIB = 2**20


@pytest.fixture
def checked(bed, on_hosts):
    def checked(*arguments, code=0, with_driver=False, then=None, **options):
        def program():
            def start_engine(name, registry, srun):
                engine = plain_engine.PlainEngine(registry, with_driver)
                if then:
                    then(engine)
                return engine

            with mock.patch("shoal._engines.choice.start_engine", start_engine):
                sys.exit(main(["check", *sys.argv[1:]]))

        output = on_hosts(bed, "-c", script_of(program), *arguments, **options).finish(code)
        return json.loads(output) if "--json" in arguments else output

    return checked


def pairs(links):
    return [f"{link['from']}>{link['to']}" for link in links]


def alike(count, **odd):
    """Hosts of which n2 has these differences."""
    usual = HostInfo("", "", "3.11.7", "0.1.0", "2.9.0+cu128", 8, 4, "", 65536, None, 2**34)
    return [usual._replace(name=f"n{at}", **(odd if at == 2 else {})) for at in range(1, count + 1)]


def test_this_machine_alone(python):
    def program():
        main(["check"])
        assert "torch" not in sys.modules

    run = python("-c", script_of(program))
    verdict, *_, row = run.finish().splitlines()
    assert re.fullmatch("OK: .* on this machine.", verdict)
    assert row.split()[2:5:2] == [platform.python_version(), importlib.metadata.version("torch")]


def test_a_sound_cluster(bed, checked):
    report = checked("--json", with_driver=True)
    machines = [bed.login, *bed.nodes]
    assert (report["ok"], report["faults"], report["unreachable"]) == (True, [], [])
    assert [(host["name"], host["address"]) for host in report["hosts"]] == [
        (machine.name, machine.address) for machine in machines
    ]
    assert {"login>n1", "n1>n2", "n2>n3", "n3>login"} <= {*pairs(report["bandwidth"])}
    for link in report["bandwidth"]:  # each was measured for at least half a second
        sender = next(machine for machine in machines if machine.name == link["from"])
        assert sender.traffic()[1] >= link["bytes_per_second"] / 2 > 0


def test_a_firewall_between_two_hosts(bed, checked):
    bed.nodes[0].drop(bed.nodes[2])
    report = checked("--json", code=1)
    assert pairs(report["unreachable"]) == ["n1>n3", "n3>n1"]
    [fault] = report["faults"]
    assert fault["text"].startswith(f"n1 cannot reach, or be reached by, n3 ({bed.nodes[2].address}:")
    assert pairs(report["bandwidth"]) == ["n1>n2", "n2>n3"]


def test_a_host_that_is_odd_in_many_ways(bed, checked, tmp_path):
    (tmp_path / "torch-1.0.dist-info").mkdir()
    (tmp_path / "torch-1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 1.0\n")
    bed.nodes[1].drop(bed.nodes[0], bed.nodes[2])
    bed.nodes[1].prefix += ["prlimit", "--nofile=512"]
    variables = {node.name: {"CUDA_VISIBLE_DEVICES": "0,1"} for node in bed.nodes}
    variables["n2"] = {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": tmp_path}
    output = checked(code=1, variables=variables)
    assert output.startswith("FAILED: 2 faults and ")
    for expected in (
        "fault    n2 cannot reach, or be reached by, n1, n3 ",
        "fault    n2 has torch 1.0, but n1, n3 have torch ",
        "warning  n2 has 1 GPU, but n1, n3 have 2 GPUs.",
        "warning  n2 has a limit of under 4096 open files.",
        "/s to n1",
    ):
        assert expected in output


def test_a_host_that_sends_slowly(bed, checked):
    bed.nodes[1].throttle("4mbit")
    report = checked("--json")
    assert any(one["hosts"] == ["n2"] and "n2 sends at" in one["text"] for one in report["warnings"]), report


def test_a_network_that_drops_large_packets(bed, checked):
    bed.nodes[0].run(
        "nft",
        "add table inet cut; add chain inet cut in { type filter hook input priority 0; }; "
        f"add rule inet cut in ip saddr {bed.nodes[1].address} ip length gt 1000 drop",
    )

    def hurry(engine):
        engine.hosts[0].run(plain_engine.shorten, "CHECK_SILENCE", 1)

    [fault] = checked("--json", code=1, nodes=bed.nodes[:2], then=hurry)["faults"]
    assert re.match("n2 cannot send to n1: they connect, .* MTU", fault["text"])


def test_a_host_that_is_lost_meanwhile(checked):
    def lose_n2(engine):
        engine.all_hosts = engine.hosts.copy
        engine.daemons["n2"].kill()
        engine.daemons["n2"].wait()

    report = checked("--json", code=1, then=lose_n2)
    [fault] = report["faults"]
    assert fault["text"].startswith("n2 could not be checked: host n2 was lost")
    assert pairs(report["bandwidth"]) == ["n1>n3", "n3>n1"]


def test_a_request_or_an_answer_that_cannot_travel_is_an_error(bed, across):
    def program(cluster):
        def only_here(host): ...

        [host] = cluster._controller.engine.all_hosts()
        with pytest.raises(AttributeError, match="only_here"):
            host.run(only_here)
        host.run(ThisHost.reserve_port)
        with pytest.raises(shoal.Error, match=r"n1 could not send its answer.*socket"):
            host.run(vars)
        assert host.run(ThisHost.facts).cpus

    across(bed, program, nodes=bed.nodes[:1]).finish()


def test_a_host_that_cannot_join(bed, checked):
    bed.nodes[0].drop(bed.login)
    output = checked("--join-timeout=1", code=1, nodes=bed.nodes[:1])
    assert output.startswith("FAILED: 1 fault.\n  fault    a run cannot start: n1 did not join")
    assert bed.login.address in output


@pytest.mark.parametrize(
    ("odd", "is_fault", "text"),
    [
        ({"python": "3.12.1"}, True, "n2 has Python 3.12, but n1, n3 have Python 3.11."),
        ({"python": "3.11.9"}, False, "n2 has Python 3.11.9, but"),
        ({"torch": "2.9.0+cpu"}, False, "n2 has torch 2.9.0+cpu, but"),
        ({"torch": None}, False, "n2 has no torch, but"),
        ({"cpus": 1}, False, "n2 has 1 CPU, but"),
        ({"gpus": 0, "gpu_trouble": "the GPU masks disagree"}, True, "on n2, the GPU masks disagree"),
        ({"processes": 0}, False, "n2 has room for under 1024 more processes"),
        ({"shared_memory": 64 * MIB}, False, "n2 has under 1.0 GiB free in /dev/shm"),
    ],
)
def test_what_a_difference_means(odd, is_fault, text):
    [finding] = findings_of(Measurements(hosts=alike(3, **odd)))
    assert (finding.is_fault, finding.hosts, finding.text[: len(text)]) == (is_fault, ["n2"], text)


@pytest.mark.parametrize(
    ("from_a", "to_b", "text"),
    [(1, 90, "a sends at"), (90, 1, "b receives at"), (90, 90, "the link from a to b has")],
)
def test_who_is_blamed_for_a_slow_link(from_a, to_b, text):
    ring = {("a", "b"): MIB, ("b", "c"): 100 * MIB, ("c", "a"): 80 * MIB}
    [finding] = findings_of(
        Measurements(ring=ring, retries={("a", "c"): from_a * MIB, ("c", "b"): to_b * MIB})
    )
    assert finding.text == f"{text} 1.0 MiB/s, where a good link has 100 MiB/s."


def test_a_large_cluster_fits_on_a_screen(monkeypatch, capsys):
    cut = {(f"n{number}", "n200"): "refused" for number in range(1, 200)}
    monkeypatch.setattr(check, "_measure", lambda _: Measurements("many", alike(200), unreachable=cut))
    with pytest.raises(SystemExit, match="1"):
        main(["check"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert "n200 cannot be reached by n1, n2, n3, n4, n5, n6 and 193 more" in lines[1]
    assert lines[-2].startswith("n200 ")


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon"])
def test_a_bad_time_out(seconds, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", f"--join-timeout={seconds}"])
    assert "is not a number of seconds" in capsys.readouterr().err
