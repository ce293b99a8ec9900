"""The tensor transport between real Ray actors. This process never loads Ray: see ray_cluster.py."""

import subprocess
import sys
from pathlib import Path

import pytest
import testbed
from ray_cluster import RayCluster

import shoal
from shoal.integrations import ray_transport

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def nodes():
    testbed.need()
    with RayCluster(2) as cluster:
        for node, name in zip(cluster.nodes, ["near", "far"], strict=True):
            cluster.start(node, resources={name: 1})
        yield cluster


@pytest.fixture(scope="module")
def run_case(nodes):
    head, errors = nodes.nodes[0], nodes.home / "errors"
    command = [*nodes.on(head), sys.executable, HERE / "ray_transport_driver.py", head.address]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with errors.open("w") as log, subprocess.Popen(command, stderr=log, text=True, **pipes) as driver:

        def run_case(name):
            print(name, file=driver.stdin, flush=True)
            verdict = next((line for line in driver.stdout if line in ("passed\n", "failed\n")), None)
            assert verdict == "passed\n", errors.read_text()

        yield run_case
        driver.kill()


@pytest.mark.parametrize(
    "case",
    [
        "dtypes_and_shapes",
        "results_with_little_or_nothing",
        "several_readers_get_copies",
        "actors_read_from_each_other",
        "the_driver_puts_and_gets",
        "a_kept_view_is_not_overwritten",
        "what_cannot_be_sent_is_an_error",
        "another_host_is_an_error",
        "nothing_leaks",
        "a_stopped_giver_is_an_error",
        # These end actors that the others use.
        "a_dead_reader_spares_the_giver",
        "a_restarted_reader_reads",
        "a_dead_giver_is_an_error",
    ],
)
@pytest.mark.timeout(180)
def test_between_actors(run_case, case):
    run_case(case)


def test_an_unfit_ray_is_refused(monkeypatch):
    from ray.experimental import TensorTransportManager

    monkeypatch.setattr(TensorTransportManager, "garbage_collect", lambda self, obj_id, meta: None)
    with pytest.raises(shoal.Error, match="garbage_collect does not take tensor_transport_meta, tensors"):
        ray_transport.register()
