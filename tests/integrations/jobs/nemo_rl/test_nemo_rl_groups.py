"""NeMo-RL's own tests of its worker groups, from its checkout, with the workers on Shoal."""

import collections
from xml.etree import ElementTree

import frameworks
import pytest
from jobs.nemo_rl.launch import PYTEST, job_for

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]

# They read the private pool of Ray actors through which NeMo-RL starts its workers. A mesh needs none.
OF_INITIALIZERS = {
    "test_initializer_pool_is_per_node_single_node",
    "test_initializer_pool_is_per_node_multi_node",
    "test_shutdown_clears_initializer_pool",
}
NEEDS_NSYS = "test_nsight_configuration_forwarding"  # and is of an option of Ray's


def test_its_own_tests_pass_or_are_listed(tmp_path):
    tests = frameworks.checkout("SHOAL_NEMO_RL_SOURCE") / "tests/unit/distributed/test_worker_groups.py"
    with job_for(tmp_path, hosts=1) as job:
        job.start_ray([0])
        # Without its conftest.py, which looks for GPUs and writes into the checkout.
        job.launch(
            *PYTEST, tests, "-p", "group_on_mesh", "-k", f"not {NEEDS_NSYS}", "--junit-xml=results.xml"
        )
        job.driver.wait()
    outcomes = collections.defaultdict(dict)
    for case in ElementTree.parse(tmp_path / "results.xml").iter("testcase"):
        for part in list(case) or [ElementTree.Element("passed")]:
            outcomes[part.tag][case.get("name")] = part.get("message")
    assert outcomes.keys() == {"passed", "failure"}, job.output
    assert outcomes["failure"].keys() == OF_INITIALIZERS, job.output
    assert all("no attribute '_initializer_pool'" in why for why in outcomes["failure"].values())
    assert len(outcomes["passed"]) >= 23
