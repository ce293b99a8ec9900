"""Pushes SmolLM2-135M from 4 FSDP2 ranks on two test hosts into a vLLM on a third. Needs root.

Every link is shaped to one speed in both directions. The peer gathers each layer and broadcasts it over gloo.
The model has 9 heads, which vLLM cannot cut in two. So "tp2" adds 3 that are zero and change no output;
"tp3" takes it as it is, on three workers.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import frameworks
import huggingface_hub
import safetensors.torch
import torch
import vllm_hosts
from ray_cluster import RayCluster
from testbed import Testbed

from benchmarks.output import VERDICTS, markdown, number, write_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = {"tp2": "-tp=2", "tp3": "-tp=3"}
RANKS = 4
LEAST_OF_LINK = 0.85
MOST_OFF_SHARE = 0.1


@dataclass(frozen=True)
class Row:
    layout: str
    figure: str
    value: str
    is_met: bool | None = None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm", description=__doc__)
    add = parser.add_argument
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS), help="default: all")
    add("--mbits", type=int, default=1000, help="each link's Mbit/s (default: %(default)s)")
    add("--pushes", type=int, default=5, help="timed, after one that is not (default: %(default)s)")
    add("--vllm", choices=vllm_hosts.VERSIONS, default="vllm-newest", help="default: %(default)s")
    add("--json", type=Path, default=Path("build/benchmarks.vllm.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.mbits < 1 or arguments.pushes < 1:
        parser.error("--mbits and --pushes must be positive")
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make its test hosts.")
    link = arguments.mbits * 1e6 / 8
    rows = [row for layout in arguments.layouts for row in judge(layout, measure(layout, arguments), link)]
    lines = [[row.layout, row.figure, row.value, VERDICTS[row.is_met]] for row in rows]
    print("\n".join(markdown([["Layout", "Figure", "Measured", "Target"], *lines])))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    write_json(arguments.json, rows, link=f"{arguments.mbits} Mbit/s", vllm=arguments.vllm)
    return any(row.is_met is False for row in rows)


def measure(layout: str, arguments: argparse.Namespace) -> dict:
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    root = Path(__file__).parents[2]
    with RayCluster(3, frameworks.python_with(arguments.vllm)) as hosts:
        shape(hosts.bed, arguments.mbits)
        if layout == "tp2":
            model = with_even_heads(model, hosts.home / "model")
        *trainers, server = hosts.nodes
        peer = "--worker-extension-cls=benchmarks.vllm.peer.Worker"
        url, pid, log = vllm_hosts.serve(
            hosts, server, model, "--dtype=bfloat16", LAYOUTS[layout], peer, paths=[root]
        )
        ranks = []
        for rank in range(RANKS):
            place = {
                "RANK": rank,
                "WORLD_SIZE": RANKS,
                "MASTER_ADDR": trainers[0].address,
                "MASTER_PORT": 29500,
            }
            on_host = hosts.on(trainers[rank // 2], **place, GLOO_SOCKET_IFNAME="eth0", OMP_NUM_THREADS=1)
            command = [
                sys.executable,
                "-m",
                "benchmarks.vllm.trainer",
                model,
                url,
                str(pid),
                str(arguments.pushes),
            ]
            ranks.append(subprocess.Popen([*on_host, *command], cwd=root, stdout=subprocess.PIPE))
        outputs = [rank.communicate()[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            sys.exit(f"A trainer failed. The server said:\n{log.read_text()}")
    return json.loads(outputs[0].splitlines()[-1])


def with_even_heads(source: str, folder: Path) -> str:
    """One more key-value head and its query heads, all zero."""
    config = json.loads(Path(source, "config.json").read_text())
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    config |= {"head_dim": config["hidden_size"] // heads, "num_key_value_heads": groups + 1}
    config["num_attention_heads"] += heads // groups
    tensors = safetensors.torch.load_file(Path(source, "model.safetensors"))
    for name, tensor in tensors.items():
        if "self_attn" in name:
            axis = int("o_proj" in name)
            tensors[name] = torch.cat([tensor, torch.zeros_like(tensor.chunk(groups, axis)[0])], axis)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def shape(bed: Testbed, mbits: int) -> None:
    bucket = f"root tbf rate {mbits}mbit burst 1mb latency 50ms".split()
    for index, node in enumerate(bed.nodes, 1):
        node.run("tc", "qdisc", "add", "dev", "eth0", *bucket)
        bed._switch.run("tc", "qdisc", "add", "dev", f"v{index}", *bucket)


def judge(layout: str, measured: dict, link: float) -> list[Row]:
    size, times, received = measured["size"], measured["shoal"], measured["received"]
    seconds, peer = statistics.median(times), statistics.median(measured["peer"])
    share = size / len(received)
    figures = [
        ("Log-probabilities equal a fresh load's", str(measured["is_equal"]), measured["is_equal"]),
        ("A request survives a push", str(measured["has_survived"]), measured["has_survived"]),
        (
            f"Each worker's bytes, of its share of {share / 1e6:.0f} MB",
            ", ".join(f"{one / share:.2%}" for one in received),
            all(abs(one / share - 1) <= MOST_OFF_SHARE for one in received),
        ),
        ("Push, seconds", f"{number(seconds)} ({number(min(times))} to {number(max(times))})"),
        (
            f"The model's {size / 1e6:.0f} MB in that time, of the link's speed",
            f"{size / seconds / link:.1%}",
            size / seconds / link >= LEAST_OF_LINK,
        ),
        ("Gather and broadcast, seconds", f"{number(peer)}, {size / peer / link:.1%} of the link"),
    ]
    return [Row(layout, *figure) for figure in figures]


if __name__ == "__main__":
    sys.exit(main())
