"""The lines of docs/migrating.md, and the frameworks' own dispatch, meet the same cases."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
from cases import CASES, FLAT, ONE_GROUP, REFUSED, SPLIT, STAGES, Witness, lines_of
from frameworks import python_with
from ray_cluster import RayCluster
from testbed import need

from shoal import Layout, each, rows

HERE = Path(__file__).parent

SOURCES = {"NeMo-RL": "SHOAL_NEMO_RL_SOURCE", "ROLL": "SHOAL_ROLL_SOURCE"}

WITH_TEXT = [[[1, 2], ["a", "b"]], [[3], ["c"]], [[1, 2, 3], ["a", "b", "c"]]]
STOP = [7, 8, 9]
OWN_BATCHES = {
    "NeMo-RL": WITH_TEXT,
    "ROLL": [[*part, stop] for part, stop in zip(WITH_TEXT, [STOP, STOP, [STOP, STOP]], strict=True)],
    "SkyRL": [[ids, len(ids), {"step": 1, "uids": ["a", "b", "c"]}] for ids, _ in WITH_TEXT],
}

every_case = pytest.mark.parametrize(
    ("framework", "number"),
    [
        pytest.param(framework, number, id=f"{framework}-{number}-{case.mode}")
        for framework, cases in CASES.items()
        for number, case in enumerate(cases)
    ],
)


@pytest.fixture(scope="module")
def meshes(cluster):
    host = cluster.spawn(Witness, 4)()
    return {
        shape: cluster.spawn(Witness, dict(zip(["dp", "pp", "tp"], shape, strict=True)), inside=host)()
        for shape in (FLAT, STAGES, SPLIT, ONE_GROUP)
    }


@pytest.mark.parametrize("framework", CASES)
def test_every_line_of_the_page_has_a_case(framework):
    assert lines_of(framework).keys() == {case.mode for case in CASES[framework]}


@every_case
def test_shoal_meets_the_case(meshes, framework, number):
    case = CASES[framework][number]
    mesh = meshes[case.shape]
    mesh.all(Witness.begin)(each(range(4)), case.shape)
    names = {"mesh": mesh, "f": Witness.answer, "Layout": Layout, "each": each, "rows": rows, **case.more}
    try:
        call = eval(
            lines_of(framework)[case.mode], names | dict.fromkeys(["x", "values", "batch"], case.given)
        )
    except ValueError:
        result = REFUSED
    else:
        result = [future.result() for future in call] if isinstance(call, list) else call.result()
    assert {"received": mesh.all(Witness.received)().result(), "result": result} == case.ours


@functools.cache
def run_on_ray(framework):
    """Returns the program's report, or else its output, so that a failure too is met only once."""
    name = framework.lower()
    path = [str(HERE), *([str(HERE / "skyrl_site")] if framework == "SkyRL" else [])]
    if variable := SOURCES.get(framework):
        if not os.environ.get(variable):
            pytest.skip(f"{framework} is not on PyPI: set {variable} to a checkout of it")
        path.append(os.path.abspath(os.environ[variable]))
    need()
    python = python_with(f"{name}-dispatch")
    variables = {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": 1, "OMP_NUM_THREADS": 1}
    with RayCluster(0, python) as ray:
        ray.start(ray.login, gpus=4 if framework == "OpenRLHF" else 0, **variables)  # it insists on them
        report, log = ray.home / "report.json", ray.home / "log"
        program = [python, HERE / f"{name.replace('-', '_')}_side.py", report]
        with log.open("w") as output:
            subprocess.run(
                [*ray.on(ray.login, **variables), *program], cwd=ray.home, stdout=output, stderr=output
            )
        return json.loads(report.read_text()) if report.exists() else log.read_text()


def report_of(framework):
    if isinstance(report := run_on_ray(framework), str):
        pytest.fail(report, pytrace=False)
    return report


@pytest.mark.frameworks
@pytest.mark.timeout(900)
@every_case
def test_the_framework_meets_the_case(framework, number):
    assert report_of(framework)["cases"][number] == CASES[framework][number].theirs


@pytest.mark.frameworks
@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", OWN_BATCHES)
def test_shoal_cuts_and_joins_the_frameworks_own_batch(framework):
    assert report_of(framework)["parts"] == OWN_BATCHES[framework]
