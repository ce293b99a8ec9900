"""vLLM on test hosts. It reports usage unless told not to, so it runs only where there is no way out."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
VERSIONS = ["vllm", "vllm-newest"]  # in requirements/frameworks

PLUGIN = {
    "test_kernels-0.dist-info/METADATA": "Name: test-kernels\nVersion: 0\n",
    "test_kernels-0.dist-info/entry_points.txt": "[vllm.general_plugins]\nkernels = vllm_kernels:install\n",
}


def variables(home, machine, paths=()):
    for name, text in PLUGIN.items():
        (file := home / "extra" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [home / "extra", HERE, *paths])),
        "VLLM_NO_USAGE_STATS": 1,
        "DO_NOT_TRACK": 1,
        "VLLM_HOST_IP": machine.address,  # or it looks for a route to a public address
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": 1,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": 0,  # at any value, replicas may share a memory node
        "VLLM_SERVER_DEV_MODE": 1,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "TORCH_COMPILE_DISABLE": 1,
    }


def serve(hosts, machine, model, *options, paths=()):
    """Starts a server, which ends with `hosts`. Returns its URL, its pid and its log."""
    settings = variables(hosts.home, machine, paths=paths)
    settings["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = int("--enable-lora" in options)
    command = [
        *hosts.on(machine, **settings),
        *[hosts.python, "-m", "vllm.entrypoints.cli.main", "serve", model, f"--host={machine.address}"],
        *["--served-model-name=base", "--enforce-eager", "--max-model-len=512"],
        *['--weight-transfer-config={"backend": "shoal"}', *options],
    ]
    path = hosts.home / f"{machine.name}.log"
    with path.open("w") as log:
        server = subprocess.Popen(command, cwd=hosts.home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    hosts.callback(server.wait)
    hosts.callback(server.kill)
    return f"http://{machine.address}:8000", server.pid, path
