"""Hosts that end, are cut off, or are only busy."""

import os
import signal
import time

import psutil
import pytest
from prelude import forever, raised, spawn, step, touch, wait_for

import shoal

GPUS = {name: {"CUDA_VISIBLE_DEVICES": name + "-gpu"} for name in ("n1", "n2", "n3")}


def until_n2_is_lost():
    """Returns a mesh, its neighbour, a result that is left on n2, and one that was read from there."""
    mesh = spawn(2, hosts=2, gpus=1)
    neighbour = spawn(2, beside=mesh, name="neighbour")
    kept = mesh[1].one("run")(bytes, 10**6)
    read = mesh[1].one("run")(bytes, 10**6)
    read.result()
    neighbour.ready()
    error = raised(shoal.HostLost, mesh[1].one("run")(forever, "running").result)
    print(error.rank, error.signal, error.exit_code, str(error).splitlines()[0], flush=True)
    return mesh, neighbour, kept, read


def idle():
    mesh = spawn().ready()
    step("ready")
    print(mesh.one("run")(int).result())


def cut_off(bed):
    bed.nodes[1].drop(bed.login, bed.nodes[0])


@pytest.mark.parametrize(
    ("fault", "why"),
    [(cut_off, "it has not answered for"), (lambda bed: bed.nodes[1].kill_all(), "process there has ended")],
)
def test_a_lost_host_is_named_and_replaced(bed, across, terminal, fault, why):
    def program():
        mesh, neighbour, kept, read = until_n2_is_lost()
        input()
        assert mesh[0].one("run")(len, shoal.after(read)).result() == 10**6
        for fetch in kept.result, mesh[0].one("run")(len, shoal.after(kept)).result:
            try:
                fetch()
            except shoal.HostLost as error:
                print(error)
        survivor = mesh[0].one("run")(os.getpid).result()
        neighbour.restart()
        mesh[1].restart()
        assert mesh[0].one("run")(os.getpid).result() == survivor
        for one in mesh, neighbour:
            print(*one.all("run")(os.getenv, "CUDA_VISIBLE_DEVICES").result())

    driver = across(bed, program, variables=GPUS, lost_after=3)
    driver.expect("running")
    fault(bed)
    line = driver.read_line()
    assert line.startswith("1 None None actor[1] on n2 was lost with its host: ")
    assert why in line
    while bed.nodes[1].processes():  # they end themselves
        time.sleep(0.01)
    workers = terminal.json("status")["workers"]
    assert [(worker["host"], worker["phase"]) for worker in workers] == [("n1", "idle"), ("n2", "dead")] * 2
    driver.send()
    unread = "a value on host n2 could not be read: that host was lost"
    assert driver.finish().splitlines() == [unread, unread, "n1-gpu n3-gpu", "n1-gpu n3-gpu"]


def test_a_restart_with_no_host_to_spare(bed, across):
    def program():
        mesh, *_ = until_n2_is_lost()
        mesh.restart()

    driver = across(bed, program, nodes=bed.nodes[:2], variables=GPUS)
    driver.expect("running")
    bed.nodes[1].kill_all()
    driver.finish(1)
    assert "needs a host in place of n2, which was lost, but the run has no other to spare" in driver.stderr


def test_a_frozen_host_is_not_taken_for_dead(bed, across, terminal):
    def program():
        mesh = spawn().ready()
        print("ready", flush=True)
        input()
        calls = [mesh.one("run")(len, bytes(8000)) for _ in range(2000)]  # more than the sockets hold
        print(sum(call.result() for call in calls))

    driver = across(bed, program, nodes=bed.nodes[:1], lost_after=3)
    driver.expect("ready")
    for pid in (frozen := bed.nodes[0].processes()):
        os.kill(pid, signal.SIGSTOP)
    driver.send()
    assert "on n1, where Shoal does not answer" in terminal.verdict("silent-host")
    time.sleep(4)
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    assert driver.finish() == "16000000\n"


def test_a_frozen_driver_keeps_its_workers_and_their_results(bed, across, tmp_path):
    def program():
        mesh = spawn().ready()
        mesh.one("run")(wait_for, signal_file)
        calls = [mesh.one("run")(os.urandom, 8000) for _ in range(2000)]  # more than the sockets hold
        step("ready")
        print(sum(len(call.result()) for call in calls))

    signal_file = str(tmp_path / "go")
    driver = across(bed, program, nodes=bed.nodes[:1], lost_after=3)
    driver.expect("ready")
    driver.process.send_signal(signal.SIGSTOP)
    touch(signal_file)
    time.sleep(5)
    driver.process.send_signal(signal.SIGCONT)
    driver.send()
    assert driver.finish() == "16000000\n"


def test_one_lost_probe_loses_no_host(bed, across):
    first_packet_of_each_connection = """
        table ip once {
            set seen { type inet_service . inet_service; flags dynamic; }
            chain out {
                type filter hook output priority 0;
                tcp sport . tcp dport @seen accept
                add @seen { tcp sport . tcp dport } drop
            }
        }
    """
    driver = across(bed, idle, nodes=bed.nodes[:1], lost_after=3)
    driver.expect("ready")
    bed.nodes[0].run("nft", "-f", "-", input=first_packet_of_each_connection)
    time.sleep(5)
    driver.send()
    assert driver.finish() == "0\n"


def test_a_partition_that_healed_too_late_is_still_the_cause(bed, across):
    def connections():
        listed = bed.login.run(
            "ss", "-Htn", "state", "established", "dst", bed.nodes[1].address, capture_output=True
        )
        return len(listed.stdout.splitlines())

    def program():
        until_n2_is_lost()

    driver = across(bed, program, nodes=bed.nodes[:2], variables=GPUS, lost_after=3)
    driver.expect("running")
    driver.process.send_signal(signal.SIGSTOP)
    cut_off(bed)
    while bed.nodes[1].processes() or connections() > 3:  # all but those that probe
        time.sleep(0.01)
    bed.nodes[1].mend()
    while connections():  # the host has closed them
        time.sleep(0.01)
    driver.process.send_signal(signal.SIGCONT)
    assert "it has not answered for" in driver.finish()


def test_a_run_ends_though_a_host_is_frozen(bed, across):
    def program():
        spawn().ready()
        print("ready", flush=True)
        input()

    driver = across(bed, program, nodes=bed.nodes[:1], grace=1, lost_after=3)
    driver.expect("ready")
    for pid in (frozen := bed.nodes[0].processes()):
        os.kill(pid, signal.SIGSTOP)
    driver.send()
    assert driver.process.wait() == 0
    assert "n1" in driver.stderr
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    driver.wait_until_nothing_is_left()


def test_a_killed_agent_loses_its_own_host_and_no_other(bed, across):
    def program():
        mesh, *_ = until_n2_is_lost()
        input()
        print(mesh[0].one("run")(int).result())

    driver = across(bed, program, nodes=bed.nodes[:2], variables=GPUS)
    driver.expect("running")
    next(one for one in map(psutil.Process, bed.nodes[1].processes()) if one.name() == "shoal-agent").kill()
    assert "was lost with its host's agent" in driver.read_line()
    while bed.nodes[1].processes():
        time.sleep(0.01)
    driver.send()
    assert driver.finish() == "0\n"


def transfer():
    mesh = spawn(2, hosts=2)
    call = mesh[1].one("run")(len, shoal.after(mesh[0].one("run")(bytes, 30 * 2**20)))
    try:
        print(call.result())
    except shoal.HostLost as error:
        print(error)


def begin_transfer(bed, across):
    maker, reader, _ = bed.nodes
    maker.throttle("80mbit")
    driver = across(bed, transfer, nodes=[maker, reader], lost_after=3)
    while reader.traffic()[0] < 2**20:
        time.sleep(0.005)
    return driver


def test_a_transfer_outlasts_a_frozen_reader(bed, across):
    driver = begin_transfer(bed, across)
    for pid in (frozen := bed.nodes[1].processes()):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(5)
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    assert driver.finish() == f"{30 * 2**20}\n"


def test_a_partition_between_two_hosts_fails_their_transfer(bed, across):
    driver = begin_transfer(bed, across)
    bed.nodes[0].drop(bed.nodes[1])
    assert driver.finish().startswith("a value on host n1 could not be read: it has not answered")


def test_a_frozen_host_holds_up_neither_other_spawns_nor_ctrl_c(bed, across):
    def program():
        print("ready", flush=True)
        input()
        spawn().ready()
        print("one", flush=True)
        spawn(2, hosts=2)

    driver = across(bed, program, nodes=bed.nodes[:2])
    driver.expect("ready")
    for pid in bed.nodes[1].processes():
        os.kill(pid, signal.SIGSTOP)
    driver.send()
    driver.expect("one")
    driver.wait_until_asleep()
    driver.process.send_signal(signal.SIGINT)
    assert driver.process.wait() == -signal.SIGINT


def test_errors_that_only_a_lost_host_could_have_read_do_not_fail_the_program(bed, across):
    def program():
        mesh = spawn(4, hosts=2)
        callee, caller = (mesh[rank] for rank, one in enumerate(mesh.ready().status()) if one.host == "n2")
        calling = caller.one("run")(lambda: callee.one("run")(forever, "running").result())
        raised(shoal.HostLost, calling.result)

    driver = across(bed, program)
    driver.expect("running")
    bed.nodes[1].kill_all()
    driver.finish()
