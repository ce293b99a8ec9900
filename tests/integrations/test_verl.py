"""The adapters under the real verl. Its programs run only on a test host, since it may start Ray."""

import importlib.metadata
import json
import os
import subprocess
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import frameworks
import pytest
from ray_cluster import RayCluster
from testbed import need

PROGRAMS = Path(__file__).parent / "verl_programs"
NEED_ONLY_COUNTED_GPUS = [
    "colocated_workers",
    "colocated_workers_fused",
    "driverfunc_to_worker",
    "high_level_scheduling_api",
    "nested_worker",
]

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]  # the first one installs verl


def pretend_installed(folder, name, version):
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return metadata


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metadata")
    if not any(importlib.metadata.distributions(name="shoal")):  # it is used from its source tree
        project = tomllib.loads((frameworks.ROOT / "pyproject.toml").read_text())["project"]
        lines = [f"{name} = {module}" for name, module in project["entry-points"]["verl.plugins"].items()]
        text = "\n".join(["[verl.plugins]", *lines])
        (pretend_installed(folder, "shoal", "0") / "entry_points.txt").write_text(text)
    return {
        "PYTHONPATH": os.pathsep.join([str(PROGRAMS), str(folder)]),
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "WANDB_MODE": "disabled",
    }


@pytest.fixture
def hosts():
    need()
    with RayCluster(1, frameworks.python_with("verl")) as hosts:
        yield hosts


@pytest.fixture
def start_ray(hosts, variables):
    return lambda machine, **options: hosts.start(machine, cpus=16, **options, **variables)


@pytest.fixture
def run(hosts, variables, tmp_path):
    def run(program, *arguments, **more):
        program = PROGRAMS / program if program.endswith(".py") else program
        command = [*hosts.on(hosts.login, **variables | more), hosts.python, program, *arguments]
        # Files, since a pipe would wait for whatever else has inherited it.
        with (tmp_path / "out").open("w+") as output, (tmp_path / "err").open("w+") as errors:
            code = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, cwd=tmp_path
            )
        assert code == 0, (tmp_path / "out").read_text() + (tmp_path / "err").read_text()
        return (tmp_path / "out").read_text()

    return run


def test_a_group_gives_what_rays_gives(hosts, start_ray, run, tmp_path):
    run("verl_groups.py", "shoal", "shoal.json")
    start_ray(hosts.login)
    run("verl_groups.py", "ray", "ray.json")
    ours, theirs = (json.loads((tmp_path / name).read_text()) for name in ("shoal.json", "ray.json"))
    assert ours == theirs
    assert ours["dp compute"] == [15, 30, 45]
    assert ours["layout"][0][1][2]["rank"] == ["torch.int64", [1, 1, 1, 2, 2, 2]]
    assert ours["master"] is ours["colocated, processes"] is True


def test_split_and_merged_pools_share_gpus_as_on_ray(hosts, start_ray, run):
    start_ray(hosts.login, gpus=2)
    start_ray(hosts.nodes[0], gpus=2, resources={"H20": 1}, CUDA_VISIBLE_DEVICES="7,5")
    run("verl_pools.py")


def test_the_launcher_finds_a_config_where_main_ppo_does(run, tmp_path):
    (tmp_path / "own.yaml").write_text("word: found")
    from_verl = "../" * 30 + str(tmp_path)
    output = run(
        "-m", "shoal.integrations.verl", "--cfg=job", f"--config-path={from_verl}", "--config-name=own"
    )
    assert "word: found" in output


def test_verls_own_controller_tests_pass_on_shoal(run, tmp_path):
    """With the checkout's verl. Each test starts its own Ray."""
    source = frameworks.checkout("SHOAL_VERL_SOURCE")
    tests = source / "tests" / "single_controller"
    run(
        *("-m", "pytest", "-p", "verl_on_shoal", "-p", "no:cacheprovider", "--junitxml=results.xml"),
        *sorted(tests.glob("*_cpu.py")),
        tests / "base",
        *(tests / f"test_{name}.py" for name in NEED_ONLY_COUNTED_GPUS),
        PYTHONPATH=os.pathsep.join([str(source), str(PROGRAMS)]),
        PYTHONDONTWRITEBYTECODE=1,
        ON_SHOAL=tmp_path / "on-shoal",
        RAY_enable_worker_prestart=0,
        RAY_prestart_worker_first_driver=0,
    )
    assert not ElementTree.parse(tmp_path / "results.xml").findall(".//skipped")
    assert len(set((tmp_path / "on-shoal").read_text().splitlines())) >= 12  # the rest make no group
