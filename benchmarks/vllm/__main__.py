"""Pushes SmolLM2-135M from 4 FSDP2 ranks on two test hosts into a two-worker vLLM on a third. Needs root.

Every link is shaped to one speed in both directions. The peer gathers each layer and broadcasts it over gloo.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import frameworks
import huggingface_hub
import vllm_hosts
from ray_cluster import RayCluster
from testbed import Testbed

from benchmarks.output import VERDICTS, markdown, number, write_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 4
LEAST_OF_LINK = 0.85
MOST_OFF_SHARE = 0.1


@dataclass(frozen=True)
class Row:
    figure: str
    value: str
    is_met: bool | None = None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm", description=__doc__)
    add = parser.add_argument
    add("--mbits", type=int, default=1000, help="each link's Mbit/s (default: %(default)s)")
    add("--pushes", type=int, default=5, help="timed, after one that is not (default: %(default)s)")
    add("--vllm", choices=vllm_hosts.VERSIONS, default="vllm-newest", help="default: %(default)s")
    add("--json", type=Path, default=Path("build/benchmarks.vllm.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.mbits < 1 or arguments.pushes < 1:
        parser.error("--mbits and --pushes must be positive")
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make its test hosts.")
    rows = judge(measure(arguments), arguments.mbits * 1e6 / 8)
    lines = [[row.figure, row.value, VERDICTS[row.is_met]] for row in rows]
    print("\n".join(markdown([["Figure", "Measured", "Target"], *lines])))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    write_json(arguments.json, rows, link=f"{arguments.mbits} Mbit/s", vllm=arguments.vllm)
    return any(row.is_met is False for row in rows)


def measure(arguments: argparse.Namespace) -> dict:
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    root = Path(__file__).parents[2]
    with RayCluster(3, frameworks.python_with(arguments.vllm)) as hosts:
        shape(hosts.bed, arguments.mbits)
        *trainers, server = hosts.nodes
        peer = "--worker-extension-cls=benchmarks.vllm.peer.Worker"
        url, _, log = vllm_hosts.serve(hosts, server, model, "--dtype=bfloat16", peer, paths=[root])
        ranks = []
        for rank in range(RANKS):
            place = {
                "RANK": rank,
                "WORLD_SIZE": RANKS,
                "MASTER_ADDR": trainers[0].address,
                "MASTER_PORT": 29500,
            }
            on_host = hosts.on(trainers[rank // 2], **place, GLOO_SOCKET_IFNAME="eth0", OMP_NUM_THREADS=1)
            command = [sys.executable, "-m", "benchmarks.vllm.trainer", model, url, str(arguments.pushes)]
            ranks.append(subprocess.Popen([*on_host, *command], cwd=root, stdout=subprocess.PIPE))
        outputs = [rank.communicate()[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            sys.exit(f"A trainer failed. The server said:\n{log.read_text()}")
    return json.loads(outputs[0].splitlines()[-1])


def shape(bed: Testbed, mbits: int) -> None:
    bucket = f"root tbf rate {mbits}mbit burst 1mb latency 50ms".split()
    for index, node in enumerate(bed.nodes, 1):
        node.run("tc", "qdisc", "add", "dev", "eth0", *bucket)
        bed._switch.run("tc", "qdisc", "add", "dev", f"v{index}", *bucket)


def judge(measured: dict, link: float) -> list[Row]:
    size, times = measured["size"], measured["shoal"]
    seconds, peer = statistics.median(times), statistics.median(measured["peer"])
    shares = [received / (size / 2) for received in measured["received"]]
    return [
        Row("Log-probabilities equal a fresh load's", str(measured["is_equal"]), measured["is_equal"]),
        Row("A request survives a push", str(measured["has_survived"]), measured["has_survived"]),
        Row(
            f"Each worker's bytes, of half of {size / 1e6:.0f} MB",
            " and ".join(f"{share:.2%}" for share in shares),
            all(abs(share - 1) <= MOST_OFF_SHARE for share in shares),
        ),
        Row("Push, seconds", f"{number(seconds)} ({number(min(times))} to {number(max(times))})"),
        Row("Of the link's speed", f"{size / seconds / link:.1%}", size / seconds / link >= LEAST_OF_LINK),
        Row("Gather and broadcast, seconds", f"{number(peer)}, {size / peer / link:.1%} of the link"),
    ]


if __name__ == "__main__":
    sys.exit(main())
