"""Pushes into real engines, of the oldest vLLM and of the newest."""

import subprocess
import sys

import frameworks
import pytest
import testbed
from ray_cluster import RayCluster
from recipes.conftest import prompt_file  # noqa: F401
from vllm_hosts import HERE, VERSIONS, serve, variables

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200)]


@pytest.fixture(params=VERSIONS)
def hosts(request):
    testbed.need()
    with RayCluster(2, frameworks.python_with(request.param)) as cluster:
        yield cluster


def run(hosts, *arguments, python=None):
    machine = hosts.nodes[0]
    settings = variables(hosts.home, machine)
    command = [*hosts.on(machine, **settings), python or hosts.python, "-u", *arguments]
    with (hosts.home / "output").open("w") as log:  # not a pipe, which a stray worker would keep open
        code = subprocess.call(command, cwd=hosts.home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    output = (hosts.home / "output").read_text()
    assert code == 0, output + "".join(log.read_text() for log in hosts.home.glob("*.log"))
    return output


def test_an_llm_samples_from_pushed_weights(hosts):
    assert "the last push left this model half written" in run(hosts, HERE / "vllm_driver.py")


def test_each_rank_has_an_llm_of_its_own(hosts):
    run(hosts, HERE / "vllm_colocated.py")


SERVERS = {
    "dense": ["-tp=2", "--enable-lora"],
    "experts": ["-tp=2", "--quantization=int16"],
    "replicas": ["--data-parallel-size=2"],
    "shared_experts": ["--data-parallel-size=2"],
}


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_on_another_host(hosts, kind):
    from vllm_models import mixtral, save, tied_llama

    model = save(mixtral(0) if "experts" in kind else tied_llama(0), hosts.home / "model")
    url, pid, _ = serve(hosts, hosts.nodes[1], model, "--dtype=float32", *SERVERS[kind])
    run(hosts, HERE / "vllm_trainer.py", kind, url, str(pid), python=sys.executable)


def test_an_expert_model_in_the_callers_process(hosts):
    run(hosts, HERE / "vllm_in_process.py")


@pytest.mark.parametrize("case", ["dense", "adapter", "experts", "tensor_parallel"])
def test_episodes_on_engines_in_a_pool(hosts, case):
    run(hosts, HERE / "vllm_sampler.py", case)


@pytest.mark.parametrize("case", ["dense", "adapter", "raw"])
def test_episodes_on_servers(hosts, case):
    run(hosts, HERE / "vllm_server_sampler.py", case)


@pytest.mark.parametrize("case", ["whole", "tensor_parallel", "adapters", "fallback"])
def test_grpo_samples_through_vllm(hosts, prompt_file, case):  # noqa: F811
    run(hosts, HERE / "vllm_grpo.py", case, prompt_file)


@pytest.mark.parametrize("case", ["whole", "adapters", "server"])
def test_the_trainers_log_probs_equal_vllms(hosts, case):
    print(output := run(hosts, HERE / "vllm_ratio.py", case))
    assert "warmup failed" not in output


@pytest.mark.parametrize("hosts", VERSIONS[1:], indirect=True)
def test_grpo_calls_a_tool_while_vllm_runs_ahead(hosts):
    from shoal.recipes.grpo._model.pretrained import find

    print(output := run(hosts, HERE / "vllm_grpo.py", "calculator", find(None).folder))
    assert "encoder cache" not in output
