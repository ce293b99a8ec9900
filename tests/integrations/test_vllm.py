"""The vLLM extension in a real engine, by itself and under OpenRLHF.

vLLM reports usage unless it is told not to, so it runs only on a test host, which has no way out.
"""

import importlib.metadata
import json
import os
import subprocess
import threading
import types
from pathlib import Path

import frameworks
import numpy as np
import pytest
import testbed
from ray_cluster import RayCluster
from recipes.conftest import prompt_file, save_tiny_model  # noqa: F401

import shoal
from shoal import weights
from shoal.integrations import openrlhf
from shoal.integrations.vllm import Engines, WorkerExtension

HERE = Path(__file__).parent

PLUGIN = {
    "test_kernels-0.dist-info/METADATA": "Name: test-kernels\nVersion: 0\n",
    "test_kernels-0.dist-info/entry_points.txt": "[vllm.general_plugins]\nkernels = vllm_kernels:install\n",
}
# OpenRLHF imports these names for ring attention. Their package needs CUDA to install.
FLASH_ATTN = {
    "flash_attn/bert_padding.py": "index_first_axis = pad_input = rearrange = unpad_input = None\n",
    "flash_attn/utils/distributed.py": "all_gather = None\n",
}


@pytest.fixture
def host():
    testbed.need()
    with RayCluster(1, frameworks.python_with("vllm")) as cluster:
        yield cluster


def variables(host, files):
    for name, text in files.items():
        (file := host.home / "extra" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return {
        "PYTHONPATH": os.pathsep.join([str(host.home / "extra"), str(HERE)]),
        "VLLM_NO_USAGE_STATS": 1,
        "DO_NOT_TRACK": 1,
        "VLLM_HOST_IP": host.nodes[0].address,  # or it looks for a route to a public address
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": 1,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "TORCH_COMPILE_DISABLE": 1,
    }


def run(host, settings, script, *arguments):
    command = [*host.on(host.nodes[0], **settings), host.python, "-u", HERE / script, *arguments]
    with (host.home / "output").open("w") as log:  # not a pipe, which a stray worker would keep open
        code = subprocess.call(command, cwd=host.home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    output = (host.home / "output").read_text()
    assert code == 0, output
    return output


@pytest.mark.frameworks
@pytest.mark.timeout(1200)
def test_an_engine_samples_from_pushed_weights(host):
    output = run(host, variables(host, PLUGIN), "vllm_driver.py")
    assert "the last push left this model half written" in output


@pytest.mark.frameworks
@pytest.mark.timeout(1200)
def test_grpo_samples_through_vllm(host, prompt_file):  # noqa: F811
    model = save_tiny_model(host.home / "model", width=64)  # the narrowest heads that vLLM takes
    flags = "--sampler=vllm --steps=12 --group=8 --lr=0.003 --temperature=1.3 --max-new-tokens=1 --out=out"
    script = Path(shoal.__file__).with_name("__main__.py")
    settings = variables(host, PLUGIN) | {"PYTHONSAFEPATH": 1}
    run(host, settings, script, "grpo", f"--model={model}", f"--data={prompt_file}", *flags.split())
    lines = list(map(json.loads, (host.home / "out/metrics.jsonl").read_text().splitlines()))
    assert [line["held_out"] for line in lines if "held_out" in line] == [0, 1]
    # At every step, vLLM gave its samples the probabilities that the trainer gives them.
    assert 0 < max(line.get("drift", 0) for line in lines) < 1e-3


@pytest.mark.frameworks
@pytest.mark.timeout(1200)
def test_openrlhf_syncs_through_shoal(host):
    settings = variables(host, PLUGIN | FLASH_ATTN)
    host.start(host.nodes[0], gpus=3, **settings)  # OpenRLHF asks for them, and Ray only counts
    run(host, settings, "openrlhf_driver.py", host.nodes[0].address)


def connect_to(**model_config):
    """For the checks that come before anything of vLLM's is used."""
    worker = WorkerExtension()
    worker.model_config = types.SimpleNamespace(**model_config)
    with weights.Sender({}) as sender:
        Engines(lambda method, args: [getattr(worker, method)(*args)]).connect(sender)


def test_unfit_versions_are_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.10.2")
    with pytest.raises(shoal.Error, match=r"needs vllm from 0\.29 and below 0\.30, but this is 0\.10\.2"):
        connect_to(quantization=None)
    with pytest.raises(shoal.Error, match=r"needs openrlhf from 0\.11\.2"):
        openrlhf.install()


def test_a_quantized_model_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.29.0")
    with pytest.raises(shoal.Error, match=r"quantized \(fp8\)"):
        connect_to(quantization="fp8")


class Engine:
    """The extension, on a model that only keeps what it is given."""

    def __init__(self):
        self.loaded, self.before_call = {}, lambda: None
        self.worker = worker = WorkerExtension()
        worker.device, worker.model_config = "cpu", types.SimpleNamespace(quantization=None)
        worker.model_runner = types.SimpleNamespace(execute_model=None)
        worker.get_model = lambda: types.SimpleNamespace(load_weights=self.loaded.update)

    def __call__(self, method, args):
        self.before_call()
        return [getattr(self.worker, method)(*args)]


@pytest.fixture
def connected(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.29.0")
    first, second = Engine(), Engine()
    with weights.Sender({"w": np.arange(3)}) as sender:
        engines = Engines(first, second)
        engines.connect(sender)
        yield engines, sender, second


def test_a_push_empties_an_llms_prefix_cache(monkeypatch):
    class LLM(Engine):
        def reset_prefix_cache(self):
            self.had_at_reset = self.loaded["w"].tolist()

    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.29.0")
    llm = LLM()
    with weights.Sender({"w": np.arange(3)}) as sender:
        engines = Engines(llm.__call__)
        engines.connect(sender)
        engines.push(sender)
    assert llm.had_at_reset == [0, 1, 2]


def test_a_call_that_raises_ends_the_push_and_asks_for_a_new_connection(connected):
    def fail():
        raise ConnectionError("no way there")

    engines, sender, engine = connected
    engine.before_call = fail
    with pytest.raises(shoal.Error, match=r"engine 1 failed.*no way there"):
        engines.push(sender, timeout=None)
    engine.before_call = lambda: None
    with pytest.raises(shoal.Error, match=r"call connect\(\)"):
        engines.push(sender, timeout=None)
    engines.connect(sender)
    engines.push(sender)
    assert engine.loaded["w"].tolist() == [0, 1, 2]


def test_a_call_that_hangs_does_not_keep_the_trainer_from_exiting(connected):
    engines, sender, engine = connected
    before, released = set(threading.enumerate()), threading.Event()
    engine.before_call = released.wait
    try:
        with pytest.raises(shoal.Error):
            engines.push(sender, timeout=0.3)
        assert {thread.daemon for thread in set(threading.enumerate()) - before} == {True}
        with pytest.raises(shoal.Error, match=r"call connect\(\)"):
            engines.push(sender, timeout=None)
    finally:
        released.set()
